//! The layout of what is pinned, by the BTF of the compiled datapath.

use libbpf_rs::btf::types::{MemberAttr, Struct};
use libbpf_rs::{Btf, HasSize};
use synrace_common::{LAYOUT_VERSION, MAX_REASONS, REASONS};

pub fn btf() -> Btf<'static> {
    Btf::from_raw("synrace", synrace_ebpf::OBJECT)
        .unwrap()
        .expect("the object has BTF")
}

/// A C struct's size, and its fields with their offsets.
fn layout(name: &str) -> (usize, Vec<(String, usize)>) {
    let btf = btf();
    let mut structs = btf.type_by_kind::<Struct>();
    let found = structs.find(|found| found.name().is_some_and(|own| own == name));
    let found = found.unwrap_or_else(|| panic!("the BTF has no struct {name}"));
    let fields = found.iter().map(|member| {
        let MemberAttr::Normal { offset } = member.attr else {
            panic!("struct {name} has a bit field");
        };
        (
            member.name.unwrap().to_string_lossy().into_owned(),
            offset as usize / 8,
        )
    });
    (found.size(), fields.collect())
}

pub fn offset(name: &str, field: &str) -> usize {
    layout(name)
        .1
        .into_iter()
        .find(|(found, _)| found == field)
        .unwrap()
        .1
}

#[test]
fn reasons_keep_their_places_and_all_have_a_counter() {
    let released = "truncated malformed unsupported no_link link_down table_full no_port no_flow \
                    bad_sequence lost_race refusal_held undecided orphan_fragment rewrite_failed \
                    copy_failed probe_answer head_start bond_down";
    assert!(REASONS.join(" ").starts_with(released), "{REASONS:?}");
    assert!(REASONS.len() <= MAX_REASONS);
}

/// A release pins these, so a later one that changes any must raise the version and migrate them.
#[test]
fn the_pinned_types_are_those_of_this_layout_version() {
    let pinned = "action activity address alias arrival_key bond bonded_flow cached_flow call census counters cpu_state \
                  datagram_race_key delays distrust event flow flow_counts flow_key forecast fragment \
                  fragment_key grade grades heartbeat \
                  hop host label lane learned link mapping mapping_key match_key odds owner pair_key plan pool port prefix \
                  race remembered_link resolver rule rule_labels rule_set rulebook site source timeouts transient \
                  uplink uplink_activity usage usage_key";
    let describe = |name| {
        let (size, fields) = layout(name);
        let fields = fields.iter().map(|(field, at)| format!(" {field}@{at}"));
        format!("{name} ({size}):{}\n", fields.collect::<String>())
    };
    let described: String = pinned.split_whitespace().map(describe).collect();
    let described = format!("layout {LAYOUT_VERSION}\n{described}");
    assert!(described == include_str!("layout.txt"), "now:\n{described}");
}
