//! `synrace check` with a hub's file.

use synrace_lab::Family;

use super::sites::two_veths;
use crate::traffic::sockets::listen;

#[test]
fn it_reads_the_file_as_people_save_it_and_diagnoses_the_server() {
    let lab = two_veths().build();
    let (server, file) = (lab.hub(), lab.write_hub_config(&[&lab.router]));
    let good = server.read(file) + "max_rate = '200 Mbit/s'\nports = [8443]\n";
    let check = |text: &str| {
        server.write(file, text);
        let outcome = server.synrace(&format!("check --config {file}"));
        (outcome.succeeded(), outcome.stdout)
    };
    let (passes, plain) = check(&good);
    assert!(
        passes
            && plain.contains(&server.public_key())
            && plain.contains("IPv4 and IPv6 leave by eth0"),
        "{plain}"
    );
    assert_eq!(
        check(&format!("\u{feff}{}", good.replace('\n', "\r\n"))),
        (true, plain.clone())
    );
    for (old, new, words) in [
        ("eth0", "eth9", "there is no interface"),
        ("max_rate", "max_rat", "did you mean `max_rate`"),
        ("[::]", "192.0.2.1", "cannot listen"),
        ("bond.key", "none", "synrace keygen"),
    ] {
        let (passes, text) = check(&good.replace(old, new));
        assert!(!passes && text.contains(words), "{text}");
    }
    let _service = listen(server, (Family::V4.any(), 8443));
    server.nft("table inet closed { chain forward { type filter hook forward priority filter; policy drop; }; }");
    server.run("ip -6 route delete default");
    let (passes, text) = check(&good);
    assert!(
        passes
            && [
                "port 8443",
                "inet closed forward",
                "no default route for IPv6"
            ]
            .iter()
            .all(|words| text.contains(words)),
        "{text}"
    );

    let _hub = synrace_lab::Hub::start(server, file);
    assert!(check(&good).0);
}

#[test]
fn it_names_a_chain_that_shuts_out_the_routers_or_their_callers() {
    let lab = two_veths().build();
    let (server, file) = (lab.hub(), lab.write_hub_config(&[&lab.router]));
    server.write(file, &(server.read(file) + "ports = [8443]\n"));
    let complaints = || {
        let text = server.synrace(&format!("check --config {file}")).stdout;
        ["the routers' subtunnels", "the callers"].map(|what| text.contains(what))
    };
    // In the manner of ufw.
    server.nft(
        "table inet closed {
            chain not_local { fib daddr type local return; drop; }
            chain input {
                type filter hook input priority filter; policy drop
                ct state established,related accept
                jump not_local
                tcp dport 22 accept
                udp dport 53 accept
            }
            chain forward {
                type filter hook forward priority filter; policy drop
                ct state established,related accept
                iifname synrace-hub accept
            }
        }",
    );
    assert_eq!(complaints(), [true, true]);
    let port = synrace_lab::addresses::HUB_PORT;
    server.nft(&format!(
        "add rule inet closed input udp dport {{ 123, {port} }} accept"
    ));
    assert_eq!(complaints(), [false, true]);
    server.nft("add rule inet closed forward ct status dnat accept");
    assert_eq!(complaints(), [false, false]);
}
