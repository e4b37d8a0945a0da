//! Configuration keys and their values. A release names its keys, choices and ranges when it
//! refuses a file. From those we make files that it accepts, and the current build must accept them.

use std::collections::BTreeMap;

use synrace_lab::Host;
use synrace_lab::agent::binary;
use toml::{Table, Value};

use super::{Facts, assert_kept};
use crate::bond::sites::two_veths;
use crate::released::for_each_release;

/// Values for the keys whose forms no refusal lists, by the key's last name.
const FREE_FORMS: &str = r#"
    metrics = ["127.0.0.1:9748", "[::1]:9748"]
    on_link_change = ["true"]
    lan = [["lan"], "lan", "lo"]
    health = [{}]
    timeouts = [{}]
    targets = [["203.0.113.1", "2001:db8::1"]]
    gateways = [["198.51.100.1", "fe80::1"]]
    prefixes = [["192.0.2.0/24", "2001:db8:100::/56"]]
    quota = ["50 GB", "20GiB", "1.5 tb"]
    quota_reset_day = [1, 31]
    source = ["192.0.2.1", "192.0.2.0/24", "2001:db8::/32"]
    destination = ["192.0.2.1", "192.0.2.0/24", "2001:db8::/32"]
    port = [1, 65535, "443", "6000-6100"]
    fwmark = [1, "0x100", "0x100/0xff00"]
    via = ["bypass", ["wan1", "wan2"]]
    hub = ["[2001:db8::1]:7443", "localhost:7443", ["192.0.2.1:7443", "[2001:db8::1]:7443"]]
"#;

/// Has a host's synrace judge a file.
struct Judge<'a> {
    host: &'a Host,
    path: &'a str,
    command: &'a str,
}

impl Judge<'_> {
    fn refusal(&self, file: &Value) -> Option<String> {
        self.host.write(self.path, &toml::to_string(file).unwrap());
        let outcome = self.host.synrace(self.command);
        (!outcome.succeeded()).then_some(outcome.stdout + &outcome.stderr)
    }

    /// Values that the key at `path` may accept, by what is said of wrong ones.
    fn hinted_values(&self, file: &Value, path: &[&str]) -> Vec<Value> {
        let refusal = |value: Value| self.refusal(&with(file, path, value)).unwrap_or_default();
        let of_text = refusal("?".into());
        let largest = match () {
            () if of_text.contains("unknown variant") => return names_in(&of_text),
            () if of_text.contains("expected a boolean") => return vec![true.into(), false.into()],
            () if of_text.contains("expected u8") => u8::MAX.into(),
            () if of_text.contains("expected u32") => u32::MAX.into(),
            () => return Vec::new(),
        };
        let of_number = refusal(largest);
        let range = of_number.split_once("choose ").unwrap_or_default().1;
        let ends = range.split_whitespace().take(3);
        ends.filter_map(|word| word.parse().ok().map(Value::Integer))
            .collect()
    }

    /// Adds accepted files for each key in the table at `path`, named by what they set.
    fn explore(&self, file: &Value, path: &[&str], accepted: &mut BTreeMap<String, Value>) {
        let free_forms: Table = FREE_FORMS.parse().unwrap();
        let unknown_key = with(file, &[path, &["?"]].concat(), 0.into());
        for key in names_in(&self.refusal(&unknown_key).unwrap()) {
            let key = key.as_str().unwrap();
            let path = [path, &[key]].concat();
            let (name, known) = (path.join("."), accepted.len());
            let mut values = self.hinted_values(file, &path);
            values.extend(table_of(&mut file.clone(), &path).remove(key));
            values.extend(
                free_forms
                    .get(key)
                    .into_iter()
                    .flat_map(|forms| forms.as_array().unwrap().clone()),
            );
            for value in values {
                let file = with(file, &path, value.clone());
                if self.refusal(&file).is_some() {
                    continue;
                }
                if value.get(0).unwrap_or(&value).is_table() {
                    self.explore(&file, &path, accepted);
                } else {
                    accepted.insert(format!("{name} = {value}"), file);
                }
            }
            assert!(
                accepted.len() > known,
                "add a value for {name} to FREE_FORMS"
            );
        }
    }

    fn accepted_files(&self) -> BTreeMap<String, Value> {
        let base = Value::Table(self.host.read(self.path).parse().unwrap());
        let mut accepted = BTreeMap::new();
        self.explore(&base, &[], &mut accepted);
        assert_eq!(self.refusal(&base), None);
        accepted
    }

    #[track_caller]
    fn assert_accepts(&self, files: &BTreeMap<String, Value>, samples: &[&str]) {
        let accepted = files.iter().filter(|(name, file)| {
            let refusal = self.refusal(file);
            refusal.inspect(|why| eprintln!("{name}: {why}")).is_none()
        });
        let current: Facts = accepted.map(|(name, _)| name.clone()).collect();
        assert_kept(&files.keys().cloned().collect(), &current, samples);
    }
}

/// The names in "unknown field `?`, expected one of `a`, `b`".
fn names_in(refusal: &str) -> Vec<Value> {
    let list = refusal.split_once("`?`").expect(refusal).1.lines().next();
    let names = list.unwrap().split('`').skip(1).step_by(2);
    names.map(Value::from).collect()
}

/// The table that holds the key at `path`. Of a list of tables, it takes the first.
fn table_of<'a>(file: &'a mut Value, path: &[&str]) -> &'a mut Table {
    let tables = path[..path.len() - 1].iter();
    let table = tables.fold(file, |table, name| match &mut table[*name] {
        Value::Array(list) => &mut list[0],
        inner => inner,
    });
    table.as_table_mut().unwrap()
}

fn with(file: &Value, path: &[&str], value: Value) -> Value {
    let mut file = file.clone();
    table_of(&mut file, path).insert(path[path.len() - 1].to_owned(), value);
    file
}

#[test]
fn every_released_key_of_a_router_remains() {
    for_each_release(|release| {
        let lab = two_veths().build();
        lab.router.use_synrace(release);
        let rest = "wan = [{ interface = 'wan1', quota = '1 GB' }, { interface = 'wan2' }]
            rule = [{ via = 'bond' }]";
        let path = lab.write_config(&lab.bond_config("", rest));
        let judge = Judge {
            host: &lab.router,
            path,
            command: &format!("check --config {path}"),
        };
        let files = judge.accepted_files();
        lab.router.use_synrace(&binary());
        let samples = [
            "race_quic = true",
            "max_flows = 16000000",
            "timeouts.udp = 1",
            "rule.dscp = 63",
            r#"rule.via = "bypass""#,
            r#"wan.quota_action = "alert""#,
            r#"bond.scheduler = "otias""#,
        ];
        judge.assert_accepts(&files, &samples);
    });
}

#[test]
fn every_released_key_of_a_hub_remains() {
    for_each_release(|release| {
        let lab = two_veths().build();
        lab.hub().use_synrace(release);
        let judge = Judge {
            host: lab.hub(),
            path: lab.write_hub_config(&[&lab.router]),
            command: "reload",
        };
        let mut hub = lab.start_hub();
        let files = judge.accepted_files();
        hub.terminate();
        lab.hub().use_synrace(&binary());
        let _hub = lab.start_hub();
        let samples = [r#"hub.egress = "eth0""#, r#"hub.peer.name = "peer1""#];
        judge.assert_accepts(&files, &samples);
    });
}
