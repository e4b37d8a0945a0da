//! Answers `synrace explain`: the kernel says whether a flow reaches the datapath, and the datapath
//! which links it would take.

use anyhow::{Context, Result, ensure};
use synrace_common::Family;
use synrace_core::config::Via;
use synrace_core::names::ROUTING_TABLE;
use synrace_core::snapshot::Verdicts;
use synrace_core::{packets, rules};
use synrace_linux::netlink::Netlink;
use synrace_linux::network;
use synrace_linux::route_lookup::{Lookup, Resolved};
use synrace_net::{MAIN_TABLE, Network};

use crate::datapath::Datapath;
use crate::report::explanation::{Explanation, KernelRoute, Outcome, Question};
use crate::report::link_choice;

const BYPASSED: &str = "its rule leaves it to the kernel's own routes and NAT";

pub fn explain(
    question: &Question,
    datapath: &Datapath,
    verdicts: &Verdicts,
) -> Result<Explanation> {
    let (mut source, destination) = (question.source, question.destination);
    let (protocol, dscp, fwmark) = (question.protocol, question.dscp, question.fwmark);
    let mixed = "the addresses are of different families; give two of one";
    ensure!(source.is_ipv4() == destination.is_ipv4(), mixed);
    let mut netlink = Netlink::route()?;
    let network = network::read(&mut netlink).context("cannot read the network")?;
    let name_of = |ifindex| {
        let interface = network.interfaces.iter().find(|i| i.index == ifindex);
        interface.map(|interface| interface.name.clone())
    };
    let ifindex = input_interface(question, &network, &mut netlink)?;
    let port = destination.port() * u16::from(protocol.has_ports());
    let family = Family::of(source.ip());
    let route = (Lookup::to(destination.ip()).from(source, ifindex))
        .carrying(protocol.number(family), port, dscp, fwmark)
        .ask(&mut netlink);
    if let Some(own) = route.as_ref().ok().and_then(|route| route.source)
        && source.ip().is_unspecified()
    {
        source.set_ip(own);
    }
    let frame = packets::first_packet(protocol, source, destination, dscp).context(mixed)?;
    let program = datapath.callable("explain")?;
    let choice = program.explain(&frame, fwmark, ifindex)?;
    let rule = rules::at(&verdicts.snapshot.config.rule, choice.rule as usize);
    let number = rule.map(|rule| rule.number);
    let mut explanation = Explanation {
        protocol,
        source,
        destination,
        lan: name_of(ifindex),
        outcome: Outcome::Unroutable,
        reason: String::new(),
        rule: None,
        rule_name: None,
        route: None,
        algorithm: None,
        affinity: None,
        remembered: None,
        links: Vec::new(),
    };
    let is_bypassed = rule.is_some_and(|rule| rule.via == Via::Bypass);
    let misses_its_rule = is_bypassed && !Lookup::can_name(protocol.number(family), family);
    match route {
        Err(error) => explanation.reason = format!("the kernel would not route it ({error})"),
        Ok(route) if route.table == ROUTING_TABLE && misses_its_rule => {
            (explanation.outcome, explanation.rule) = (Outcome::Bypassed, number);
            explanation.reason = BYPASSED.into();
        }
        Ok(route) if route.table == ROUTING_TABLE => {
            explanation.rule = number;
            let rule = rule.cloned().unwrap_or_default();
            link_choice::describe(&mut explanation, &choice, &rule, verdicts);
        }
        Ok(route) => {
            let (outcome, reason) = why_not_steered(&route, is_bypassed);
            (explanation.outcome, explanation.reason) = (outcome, reason.into());
            explanation.rule = number.filter(|_| outcome == Outcome::Bypassed);
            explanation.route = Some(KernelRoute {
                table: route.table,
                prefix: route.prefix,
                interface: name_of(route.ifindex),
                gateway: route.gateway,
            });
        }
    }
    explanation.rule_name = explanation
        .rule
        .and(rule)
        .and_then(|rule| rule.name.clone());
    Ok(explanation)
}

/// The interface that the flow comes in on, or 0 for the router's own.
fn input_interface(question: &Question, network: &Network, netlink: &mut Netlink) -> Result<u32> {
    if let Some(name) = &question.lan {
        let interface = network.interface(name).map(|interface| interface.index);
        return interface.with_context(|| {
            format!("there is no interface named {name:?}; `ip link` lists them")
        });
    }
    let source = question.source.ip();
    if source.is_unspecified() {
        return Ok(0);
    }
    let back = Lookup::to(source).ask(netlink).ok();
    let back = back.filter(|route| route.prefix.prefix_len() > 0).with_context(|| {
            format!("no LAN of this router has {source}; give the client first, or name its interface with --lan")
        })?;
    Ok(if back.is_local { 0 } else { back.ifindex })
}

fn why_not_steered(route: &Resolved, is_bypassed: bool) -> (Outcome, &'static str) {
    let reason = match route.table {
        _ if route.is_local => "the destination is the router itself",
        MAIN_TABLE if route.prefix.prefix_len() > 0 => {
            "a more specific route of the kernel's takes it"
        }
        MAIN_TABLE if is_bypassed => return (Outcome::Bypassed, BYPASSED),
        MAIN_TABLE => "an `ip rule` sends it past synrace, or no link has a route in its family",
        _ => "an `ip rule` sends it to another table",
    };
    (Outcome::LeftAlone, reason)
}
