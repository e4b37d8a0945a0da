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
