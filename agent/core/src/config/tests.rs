use super::*;

const FILE: &str = "lan = [\"lan\"]\ncancel = \"immediate\"\n\n[[wan]]\ninterface = \"wan1\"\n\
                        prefixes = [\"2001:db8:5::/56\"]\n";

fn parse(text: &str) -> Result<Config> {
    Config::parse(text)
}

fn complaint(text: &str) -> String {
    let checked = parse(text).and_then(|config| config.validate());
    format!("{:#}", checked.expect_err(text))
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let saved_on_windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    let config = parse(&saved_on_windows).unwrap();
    assert_eq!(config, parse(FILE).unwrap());
    assert_eq!(config.cancel, Cancel::Immediate);
}

#[test]
fn an_unknown_key_is_reported_with_its_line() {
    let complaint = complaint(&format!("{FILE}colour = 1\n"));
    assert!(complaint.starts_with("line 7: unknown key `colour`"));
}

#[test]
fn fields_are_checked_against_each_other() {
    assert!(complaint("lan = ['a']\n[[wan]]\ninterface = 'a'").contains("named twice"));
    assert!(complaint(&"[[wan]]\ninterface = 'a'\n".repeat(9)).contains("at most 8"));
    let rule = |keys| complaint(&format!("[[rule]]\nvia = 'bypass'\n{keys}"));
    assert!(rule("source = '192.0.2.1'\ndestination = '::/0'").contains("different families"));
    assert!(rule("source = '192.0.2.1/33'").starts_with("line 3: \"192.0.2.1/33\" is not"));
    assert!(complaint("[[rule]]\nvia = []").starts_with("line 2: via is"));
    assert!(rule("port = '90-80'").starts_with("line 3: port is"));
    assert!(rule("port = 0").starts_with("line 3: port is"));
    assert!(rule("fwmark = '0x3/0x1'").starts_with("line 3: fwmark is"));
    assert!(rule("algorithm = 'race'").contains("chooses no link"));
    assert!(rule("dscp = 46").contains("match `fwmark`"));
    let before_bypass =
        |keys| format!("[[rule]]\ndscp = 46\n{keys}\n[[rule]]\nport = 25\nvia = 'bypass'");
    assert!(complaint(&before_bypass("")).starts_with("line 1: rule 1: "));
    let apart = parse(&before_bypass("port = 26")).unwrap();
    assert!(apart.validate().is_ok());
    assert!(complaint("[[rule]]\nfallback = 'drop'").contains("add `via`"));
    assert!(complaint(&"[[rule]]\n".repeat(1024)).contains("at most 1023"));
    assert!(complaint("[[wan]]\ninterface = 'a'\ntier = 0").starts_with("line 3: tier must be"));
    assert!(complaint("max_flows = 0").contains("from 16 to 16,000,000"));
}

#[test]
fn netfilter_is_skipped_only_on_request_and_with_a_fast_path() {
    assert!(!parse(FILE).unwrap().skip_netfilter);
    let skipping = format!("skip_netfilter = true\n{FILE}");
    let config = parse(&skipping).unwrap();
    assert!(config.skip_netfilter && config.validate().is_ok());
    assert!(complaint("skip_netfilter = true").contains("add --lan"));
    assert!(complaint(&format!("fast_path = 'off'\n{skipping}")).contains("needs the fast path"));
}

#[test]
fn a_host_has_no_limit_of_its_own_unless_one_is_set() {
    let limit = |text| parse(text).unwrap().max_flows_per_host;
    assert_eq!(
        (limit(""), limit("max_flows_per_host = 1")),
        (None, Some(1))
    );
    assert!(complaint("max_flows_per_host = 0").contains("a whole number from 1 to"));
    assert!(complaint("max_flows_per_host = -1").starts_with("line 1: "));
}

#[test]
fn a_bond_is_checked_with_its_rules() {
    assert!(complaint("[[rule]]\nvia = 'bond'").contains("add a [bond] section"));
    assert!(complaint("lan = ['synrace0']").contains("the bond's own device"));
    assert!(complaint("[[rule]]\nreplicate = true").contains("are the bond's"));
    assert!(complaint("[[rule]]\npriority = 'low'").contains("`normal` or `high`"));
}

#[test]
fn a_metered_link_stands_by_unless_it_has_a_tier() {
    let wans = ["", "metered = true", "tier = 3", "metered = true\ntier = 1"];
    let sections = wans.map(|keys| format!("[[wan]]\ninterface = 'a'\n{keys}\n"));
    let config = parse(&sections.concat()).unwrap();
    let tiers: Vec<_> = config.wan.iter().map(|wan| config.tier_of(wan)).collect();
    assert_eq!(tiers, [1, 4, 3, 1]);
}

fn quota(keys: &str) -> Result<Quota> {
    let config = parse(&format!("[[wan]]\ninterface = 'lte'\n{keys}"))?;
    config.validate()?;
    Ok(config.wan[0].quota().unwrap())
}

#[test]
fn a_quotas_sizes_are_decimal_or_binary() {
    for (text, bytes) in [
        ("50 GB", 50_000_000_000),
        ("20GiB", 20 << 30),
        (" 1.5 tb ", 1_500_000_000_000),
    ] {
        let expected = Quota {
            bytes,
            reset_day: 1,
            action: QuotaAction::Standby,
        };
        assert_eq!(quota(&format!("quota = '{text}'")).unwrap(), expected);
    }
}

#[test]
fn a_quotas_mistakes_are_refused_with_their_line() {
    let complaint = |keys: &str| format!("{:#}", quota(keys).unwrap_err());
    for size in [
        "50", "'50'", "'0 GB'", "'-1 GB'", "'1,5 GB'", "'5 Gbit'", "''",
    ] {
        let complaint = complaint(&format!("quota = {size}"));
        assert!(complaint.starts_with("line 3: quota is"), "{complaint}");
    }
    for day in [0, 32, 257] {
        assert!(complaint(&format!("quota_reset_day = {day}")).contains("from 1 to 31"));
    }
    assert!(complaint("quota_action = 'stop'").contains("no quota"));
}
