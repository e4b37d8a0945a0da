//! Spells a rule out for the kernel, whose own rules take one value of each key.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use synrace_common::{Family, Mark};
use synrace_net::{ICMP, ICMPV6, TCP, UDP};

use crate::config::{Fallback, Rule, Via};
use crate::selection::Field;

/// The kernel tries them one by one.
pub const MOST_SELECTORS: usize = 4096;

/// With those that it takes to reach the ports that they cannot name.
pub const MOST_IP_RULES: usize = 4 * MOST_SELECTORS;

/// An `ip rule` can name neither this port nor 0.
const LAST_PORT: u16 = u16::MAX;

#[derive(Clone, Debug, PartialEq)]
pub struct Selector {
    pub family: Family,
    pub source: Option<IpNet>,
    pub destination: Option<IpNet>,
    pub protocol: Option<u8>,
    /// Of the source, and then of the destination.
    pub ports: [Option<RangeInclusive<u16>>; 2],
    pub dscp: Option<u8>,
    pub mark: Option<Mark>,
    pub lan: Option<String>,
    pub bypasses: bool,
}

impl Selector {
    pub fn of_all(family: Family, bypasses: bool) -> Self {
        Self {
            family,
            source: None,
            destination: None,
            protocol: None,
            ports: [None, None],
            dscp: None,
            mark: None,
            lan: None,
            bypasses,
        }
    }
}

/// What a rule comes to in the kernel.
pub struct Spelling {
    pub selectors: Vec<Selector>,
    /// Otherwise something has been left out. Without one of its keys, a rule matches more.
    pub is_exact: bool,
}

impl Spelling {
    /// `interfaces` are the machine's, for `not_lan`.
    pub fn of(rule: &Rule, interfaces: &[&str]) -> Self {
        let own = &rule.selection;
        let bypasses = rule.via == Via::Bypass;
        let mut all = Self {
            selectors: Family::ALL
                .map(|family| Selector::of_all(family, bypasses))
                .to_vec(),
            is_exact: !own.asks_about(Field::Mac),
        };
        let fits = |selector: &Selector, net: IpNet| Family::of(net.addr()) == selector.family;
        all.times(own.prefixes(Field::Source), |one, net| {
            one.source = Some(net);
            fits(one, net)
        });
        all.times(own.prefixes(Field::Destination), |one, net| {
            one.destination = Some(net);
            fits(one, net)
        });
        all.times(own.bytes(Field::Protocol), |one, number| {
            one.protocol = Some(number);
            number != [ICMPV6, ICMP][one.family as usize] && number != 0
        });
        for (end, field) in [Field::SourcePort, Field::Port].into_iter().enumerate() {
            all.times(own.ports(field), |one, ports| {
                one.ports[end].replace(ports).is_none()
            });
        }
        all.times(own.bytes(Field::Dscp), |one, dscp| {
            one.dscp.replace(dscp).is_none()
        });
        let lans: Option<Vec<_>> = match own.lans() {
            Ok(names) => Some(names.iter().map(String::as_str).collect()),
            Err(but) if but.is_empty() || interfaces.is_empty() => {
                all.is_exact &= but.is_empty();
                None
            }
            Err(but) => Some(
                (interfaces.iter().copied())
                    .filter(|name| !but.contains(*name))
                    .collect(),
            ),
        };
        all.times(lans, |one, name| one.lan.replace(name.into()).is_none());
        all.times(Some(own.marks()), |one, mark| {
            one.mark = mark;
            true
        });
        all
    }

    /// Gives each selector each of the values that fit it, unless that makes too many.
    fn times<T: Clone>(
        &mut self,
        values: Option<impl IntoIterator<Item = T>>,
        set: impl Fn(&mut Selector, T) -> bool,
    ) {
        let Some(values) = values else { return };
        let values: Vec<_> = values.into_iter().take(MOST_SELECTORS + 1).collect();
        let pairs = (self.selectors.iter()).flat_map(|selector| {
            values
                .iter()
                .map(move |value| (selector.clone(), value.clone()))
        });
        let fitting: Vec<_> = pairs
            .filter_map(|(mut selector, value)| set(&mut selector, value).then_some(selector))
            .take(MOST_SELECTORS + 1)
            .collect();
        if values.len().max(fitting.len()) <= MOST_SELECTORS {
            self.selectors = fitting;
        } else {
            self.is_exact = false;
        }
    }

    pub fn exactly(self) -> Option<Vec<Selector>> {
        self.is_exact.then_some(self.selectors)
    }
}

/// For `ip rule`s, of which the first to match applies. The `hosts` bypass too, unless a rule confines them.
pub fn for_bypassing(rules: &[Rule], interfaces: &[&str], hosts: &[IpNet]) -> Spelling {
    let known =
        (rules.iter().enumerate()).filter(|(index, rule)| rule.concerns_routing(&rules[*index..]));
    let each: Vec<_> = known
        .map(|(_, rule)| Spelling::of(rule, interfaces).exactly())
        .collect();
    let has_all = each.iter().all(Option::is_some);
    let confined = (rules.iter())
        .filter(|rule| !hosts.is_empty() && rule.fallback == Fallback::Drop)
        .flat_map(|rule| Spelling::of(rule, interfaces).selectors)
        .map(|selector| Selector {
            dscp: None,
            ..selector
        });
    let hosts = hosts.iter().map(|&net| Selector {
        source: Some(net),
        ..Selector::of_all(Family::of(net.addr()), true)
    });
    let all = each
        .into_iter()
        .flatten()
        .flatten()
        .chain(confined)
        .chain(hosts)
        .collect();
    let selectors = [0, 1].into_iter().fold(all, without_unnamable_ports);
    Spelling {
        is_exact: has_all && selectors.len() <= MOST_IP_RULES,
        selectors,
    }
}

/// Settles all other ports first, so that what comes after can only be the last port, or none.
fn without_unnamable_ports(all: Vec<Selector>, end: usize) -> Vec<Selector> {
    let has = |selector: &Selector, port| {
        (selector.ports[end].as_ref()).is_none_or(|own| own.contains(&port))
    };
    let is_namable =
        |one: &Selector| one.ports[end].is_none() || !has(one, 0) && !has(one, LAST_PORT);
    if all.iter().all(is_namable) {
        return all;
    }
    let the_rest = Family::ALL.map(|family| Selector::of_all(family, false));
    let mut spelled = Vec::new();
    for mut selector in all.iter().cloned().chain(the_rest) {
        let (first, last) = selector.ports[end]
            .clone()
            .map_or((0, LAST_PORT), RangeInclusive::into_inner);
        let namable = first.max(1)..=last.min(LAST_PORT - 1);
        selector.ports[end] = Some(namable.clone());
        spelled.extend((!namable.is_empty()).then_some(selector));
    }
    for mut selector in all {
        if spelled.len() > MOST_IP_RULES {
            break;
        }
        let (has_none, has_last) = (has(&selector, 0), has(&selector, LAST_PORT));
        let is_left = |number: &u8| {
            if [TCP, UDP].contains(number) {
                has_last
            } else {
                has_none
            }
        };
        selector.ports[end] = None;
        match selector.protocol {
            None if has_none && has_last => spelled.push(selector),
            only => {
                let numbers = only
                    .map_or(1..=u8::MAX, |number| number..=number)
                    .filter(is_left);
                spelled.extend(numbers.map(|number| Selector {
                    protocol: Some(number),
                    ..selector.clone()
                }));
            }
        }
    }
    spelled
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn for_ipv4(rules: &[&str]) -> Vec<Selector> {
        let text: String = rules
            .iter()
            .map(|keys| format!("[[rule]]\nsource = '192.0.2.1'\n{keys}\n"))
            .collect();
        let mut all =
            for_bypassing(&Config::parse(&text).unwrap().rule, &["lo", "a", "b"], &[]).selectors;
        all.retain(|selector| selector.family == Family::V4);
        all
    }

    #[test]
    fn the_kernel_gets_only_the_rules_that_bear_on_a_bypass() {
        let rules = for_ipv4(&[
            "port = 1",
            "port = '2-9'",
            "port = 5\nvia = 'bypass'",
            "port = '4-6'",
        ]);
        let known: Vec<_> = rules
            .into_iter()
            .map(|rule| (rule.ports[1].clone(), rule.bypasses))
            .collect();
        assert_eq!(known, [(Some(2..=9), false), (Some(5..=5), true)]);
    }

    #[test]
    fn lists_multiply_and_the_last_port_is_what_the_others_leave() {
        assert_eq!(
            for_ipv4(&["via = 'bypass'\nnot_lan = 'a'\nport = [1, 3, 5]"]).len(),
            6
        );
        let rules = for_ipv4(&["via = 'bypass'\nport = '65000-65535'"]).into_iter();
        let known: Vec<_> = rules
            .map(|rule| (rule.ports[1].clone(), rule.protocol, rule.bypasses))
            .collect();
        let settled = [
            (Some(65_000..=65_534), None, true),
            (Some(1..=65_534), None, false),
        ];
        assert_eq!(
            known,
            [settled, [(None, Some(TCP), true), (None, Some(UDP), true)]].concat()
        );
    }
}
