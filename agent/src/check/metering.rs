//! Diagnoses what concerns links that are paid for by the byte.

use std::fs;
use std::path::Path;

use super::finding::{Finding, Severity};
use super::router::Router;
use crate::quota_file;

/// Modems' drivers, and those by which phones share their connection. `cdc_ether` and `cdc_ncm` also
/// drive plain USB Ethernet adapters, and are known by DEVTYPE or by the interface's name instead.
const DRIVERS: [&str; 14] = [
    "cdc_mbim",
    "hso",
    "huawei_cdc_ncm",
    "iosm",
    "ipheth",
    "kalmia",
    "lg-vl600",
    "mhi_net",
    "mhi_wwan_mbim",
    "mtk_t7xx",
    "qmi_wwan",
    "qmi_wwan_q",
    "rndis_host",
    "sierra_net",
];

/// `ww` is systemd's prefix, `3g-` OpenWrt's, and `usb` the kernel's for a USB device that made up its MAC.
const NAME_PREFIXES: [&str; 6] = ["ww", "rmnet", "qmimux", "lte", "3g-", "usb"];

pub fn modems(router: Router, interfaces: &Path) -> Vec<Finding> {
    let is_decided =
        |name| (router.config.wan(name)).is_some_and(|wan| wan.metered || wan.tier.is_some());
    (router.links.iter().filter(|link| !is_decided(&link.name)))
        .filter_map(|link| {
            let (name, sign) = (&link.name, sign_of_modem(interfaces, &link.name)?);
            let others = match router.config.wan.is_empty() {
                true => ", and give each other link a [[wan]] too",
                false => "",
            };
            let text = format!(
                "{name} looks like a cellular modem or a tethered phone ({sign}) and takes part \
                 in every race; if its data costs money, make it a standby{others}:"
            );
            let interface = format!("interface = {name:?}");
            let keys = vec!["[[wan]]".into(), interface, "metered = true".into()];
            Some(Severity::Note.says(text).with(keys))
        })
        .collect()
}

fn sign_of_modem(interfaces: &Path, name: &str) -> Option<String> {
    let folder = interfaces.join(name);
    let uevent = fs::read_to_string(folder.join("uevent")).unwrap_or_default();
    let driver = fs::read_link(folder.join("device/driver")).unwrap_or_default();
    if uevent.lines().any(|line| line == "DEVTYPE=wwan") {
        return Some("its type is wwan".into());
    }
    if let Some(driver) = DRIVERS.iter().find(|known| driver.ends_with(known)) {
        return Some(format!("its driver is {driver}"));
    }
    (NAME_PREFIXES.iter().any(|prefix| name.starts_with(prefix))).then(|| "by its name".into())
}

pub fn saved_counts(path: &Path) -> Option<Finding> {
    let error = quota_file::read(path).err()?;
    Some(Severity::Warning.says(error.describe(path)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn modems_are_known_by_type_driver_or_name() {
        let interfaces = tempfile::tempdir().unwrap();
        for (name, kind, driver, sign) in [
            ("wan1", "wwan", "cdc_ether", Some("its type is wwan")),
            ("enx02", "", "rndis_host", Some("its driver is rndis_host")),
            ("eth2", "", "ipheth", Some("its driver is ipheth")),
            ("usb0", "", "cdc_ncm", Some("by its name")),
            ("enx00", "", "cdc_ncm", None),
            ("wlan0", "wlan", "iwlwifi", None),
        ] {
            let folder = interfaces.path().join(name);
            fs::create_dir_all(folder.join("device")).unwrap();
            let uevent = format!("DEVTYPE={kind}\nIFINDEX=3\n");
            fs::write(folder.join("uevent"), uevent).unwrap();
            let target = format!("../../drivers/{driver}");
            symlink(target, folder.join("device/driver")).unwrap();
            assert_eq!(sign_of_modem(interfaces.path(), name).as_deref(), sign);
        }
    }
}
