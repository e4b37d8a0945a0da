//! Generates the Rust side of `ebpf/bpf/types.h`.

use std::cell::RefCell;
use std::error::Error;
use std::path::PathBuf;
use std::rc::Rc;
use std::{env, fs};

use bindgen::callbacks::{
    DeriveInfo, DeriveTrait, EnumVariantValue, ImplementsTrait, IntKind, ItemInfo, ParseCallbacks,
};
use bindgen::{Builder, EnumVariation, Formatter};
use heck::ToUpperCamelCase;

const HEADER: &str = "../ebpf/bpf/types.h";

#[derive(Debug)]
struct Conventions {
    /// The names in `enum reason`, which are also the metrics' labels.
    reasons: Rc<RefCell<Vec<String>>>,
}

impl ParseCallbacks for Conventions {
    fn item_name(&self, item: ItemInfo) -> Option<String> {
        let is_our_type = item.name.starts_with(char::is_lowercase);
        is_our_type.then(|| item.name.to_upper_camel_case())
    }

    fn int_macro(&self, name: &str, _: i64) -> Option<IntKind> {
        let is_count = name.starts_with("MAX_") || name == "BOND_CLASSES";
        match name {
            "DNS_PORT" | "PROBE_ID" | "PROBE_PORT" | "PROBE_PORTS" => Some(IntKind::U16),
            _ => is_count.then_some(IntKind::Custom {
                name: "usize",
                is_signed: false,
            }),
        }
    }

    /// `Pod` refuses a struct with padding, whose bytes would reach the kernel undefined.
    fn add_derives(&self, info: &DeriveInfo) -> Vec<String> {
        let default = (!["Rulebook", "RuleLabels", "Label", "Pool"].contains(&info.name))
            .then_some("Default");
        let derives = ["bytemuck::Pod", "bytemuck::Zeroable"].into_iter();
        derives.chain(default).map(String::from).collect()
    }

    fn blocklisted_type_implements_trait(
        &self,
        _: &str,
        _: DeriveTrait,
    ) -> Option<ImplementsTrait> {
        Some(ImplementsTrait::Yes)
    }

    fn enum_variant_name(
        &self,
        of: Option<&str>,
        name: &str,
        _: EnumVariantValue,
    ) -> Option<String> {
        if of.is_some_and(|of| of.ends_with("reason")) {
            self.reasons.borrow_mut().push(name.to_lowercase());
        }
        name.strip_prefix("BASIS_").map(String::from)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={HEADER}");
    let reasons = Rc::default();
    let types = Builder::default()
        .header(HEADER)
        .allowlist_file(HEADER)
        .blocklist_type("link_set|LinkSet|family|Family")
        // Not Rust enums, because a map may hold any value.
        .default_enum_style(EnumVariation::NewType {
            is_bitfield: false,
            is_global: false,
        })
        .derive_hash(true)
        .derive_eq(true)
        .formatter(Formatter::None)
        .parse_callbacks(Box::new(Conventions {
            reasons: Rc::clone(&reasons),
        }))
        .generate()
        .map_err(|error| {
            format!("{error}; on Debian or Ubuntu, run `apt install clang libbpf-dev`")
        })?;
    let reasons = format!("pub const REASONS: &[&str] = &{:?};", reasons.borrow());
    let path = PathBuf::from(env::var("OUT_DIR")?).join("types.rs");
    Ok(fs::write(path, format!("{types}\n{reasons}"))?)
}
