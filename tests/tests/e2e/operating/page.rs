//! The status page.

use serde_json::{Value, json};
use synrace_lab::{Family, Host, Link, Site, ms, wait_until};

use super::browser::Browser;
use super::office;

const ON_THE_LAN: &str =
    "[web]\nlisten = '[::]:9748'\ntoken_file = '/run/token'\nnames = 'router.lan'\n";

/// The status code, and the body.
fn get(host: &Host, arguments: &str) -> (u16, String) {
    let answer = host
        .try_run(&format!(
            "curl --disable --silent --noproxy * --globoff --write-out %{{http_code}} {arguments}"
        ))
        .stdout;
    let (body, code) = answer.split_at(answer.len() - 3);
    (code.parse().unwrap(), body.into())
}

#[test]
fn it_is_off_until_set_and_then_gives_the_commands_json() {
    let lab = office();
    let agent = lab.start_agent_with_config("");
    assert_eq!(get(&lab.router, "127.0.0.1:9748").0, 0);
    lab.write_config("[web]");
    agent.order("reload");
    assert_eq!(get(lab.client(), "198.18.0.1:9748").0, 0);
    let _connections = Family::BOTH.map(|family| lab.connect(family));
    for (path, command) in [
        (
            "explain?source=198.18.0.11&destination=203.0.113.1:25&protocol=",
            "explain 198.18.0.11 203.0.113.1:25",
        ),
        (
            "flows?source=2001:db8:a::/64",
            "flows --source 2001:db8:a::/64",
        ),
        ("hosts", "hosts"),
        ("status", "status"),
    ] {
        wait_until(&format!("{path} to agree with the command"), || {
            let printed = super::json(&lab.router, command);
            let served: Value =
                serde_json::from_str(&get(&lab.router, &format!("localhost:9748/api/{path}")).1)
                    .unwrap();
            let fields = |status: &Value| {
                status
                    .as_object()
                    .unwrap()
                    .keys()
                    .cloned()
                    .collect::<Vec<_>>()
            };
            if path == "status" {
                fields(&served) == fields(&printed)
            } else {
                served == printed
            }
        });
    }
    for (request, code) in [
        ("/api/flows?kill=1&wan=wan1", 400),
        ("/api/flows?source=%ff", 400),
        ("/api/reload", 404),
        ("/api/status -X POST", 405),
    ] {
        assert_eq!(
            get(&lab.router, &format!("127.0.0.1:9748{request}")).0,
            code,
            "{request}"
        );
    }
    lab.write_config("");
    agent.order("reload");
    wait_until("the port to close", || {
        get(&lab.router, "127.0.0.1:9748").0 == 0
    });
}

#[test]
fn it_needs_its_token_and_a_known_host() {
    let lab = office();
    lab.router.write("/run/token", "\u{feff}secret\r\n");
    let open = lab.router.synrace(&format!(
        "run --config {}",
        lab.write_config("[web]\nlisten = '[::]:9748'")
    ));
    assert!(!open.succeeded() && open.stderr.contains("add `token_file`"));
    let agent = lab.start_agent_with_config(ON_THE_LAN);
    for (flags, code) in [
        ("", 401),
        ("-u any:secre", 401),
        ("-u secret:", 401),
        ("-u any:secret", 200),
        ("--oauth2-bearer secret", 200),
        ("-u any:secret -H Host:Router.LAN:9748", 200),
        ("-u any:secret -H Host:elsewhere.example", 403),
    ] {
        for url in ["198.18.0.1:9748/", "[2001:db8:a::1]:9748/api/hosts"] {
            assert_eq!(
                get(lab.client(), &format!("{flags} {url}")).0,
                code,
                "{flags} {url}"
            );
        }
    }
    lab.router.write("/run/token", "other");
    agent.order("reload");
    assert_eq!(
        ["secret", "other"]
            .map(|token| get(lab.client(), &format!("-u :{token} 198.18.0.1:9748")).0),
        [401, 200]
    );
}

#[test]
fn a_browser_shows_the_site_and_says_when_the_agent_is_gone() {
    let name = "<img src=x>";
    let link = |rtt, rate| {
        Link::tap(ms(rtt)).conditions(|conditions| conditions.bits_per_second = Some(rate))
    };
    let lab = Site::with_links([link(30, 8_000_000), link(12, 5_000_000)])
        .with_hub()
        .build();
    let _hub = lab.start_hub();
    lab.router.write("/run/token", "secret");
    let config = lab.bond_config("", &format!("{ON_THE_LAN}[[rule]]\nname = '{name}'\nport = 25\nvia = 'wan1'\n[[rule]]\nport = 22\nvia = 'bond'\n"));
    let mut agent = lab.start_agent_with_config(&config);
    let mail = lab.connect_from(
        lab.client(),
        0,
        &crate::traffic::sockets::listen(&lab.server, (crate::pinned::servers(1)[0], 25)),
    );
    let browser = Browser::start(lab.client());
    browser.post(
        "/url",
        json!({ "url": "http://any:secret@198.18.0.1:9748/" }),
    );
    browser.await_text("links", &["wan1", "wan2", "up", "198.19.2.2"]);
    browser.await_text("bond", &["tunnel", "wan2"]);
    (0..5).for_each(|_| _ = lab.download(Family::V6, 100_000));
    browser.await_text("hosts", &["198.18.0.11", "2001:db8:a::b"]);

    lab.router.run("ip link set wan2 carrier off");
    browser.await_text("links", &["down", "carrier"]);
    browser.await_text("timeline", &["wan2", "still", "carrier"]);
    browser.submit("flows", &[("source", "198.18.0.300")]);
    browser.await_text("flows-answer", &["198.18.0.300"]);
    browser.submit("flows", &[("source", "198.18.0.0/24"), ("rule", name)]);
    browser.await_text("flows-answer", &[&mail.source().to_string(), name]);
    browser.submit(
        "explain",
        &[("source", "198.18.0.11"), ("destination", "203.0.113.1:25")],
    );
    browser.await_text("explain-answer", &["placed", name]);
    wait_until("a line in each chart", || {
        lab.download(Family::V4, 100_000);
        browser.evaluate("[...document.querySelectorAll('.plot')].filter((plot) => plot.querySelector('[d^=M]')).length") == 4
    });

    let backgrounds =
        [(1100, "light", "wide"), (360, "dark", "phone")].map(|(width, scheme, name)| {
            browser.look(width, scheme, name);
            assert_eq!(
                browser
                    .evaluate("document.documentElement.scrollWidth <= innerWidth && innerWidth"),
                width
            );
            browser.evaluate("getComputedStyle(document.body).backgroundColor")
        });
    assert_ne!(backgrounds[0], backgrounds[1]);
    assert_eq!(browser.evaluate("document.images.length"), 0);
    let sources = "performance.getEntriesByType('resource').every(({ name }) => new URL(name).host == location.host)";
    assert_eq!(browser.evaluate(sources), true);
    // The only complaint is the refusal of the bad search.
    let complaints = browser.post("/se/log", json!({ "type": "browser" }));
    assert_eq!(complaints.as_array().unwrap().len(), 1, "{complaints}");

    agent.kill();
    browser.await_text("gone", &["The agent does not answer"]);
    browser.look(700, "light", "gone");
    let _agent = lab.start_agent_with_config(&config);
    wait_until("the page to recover", || {
        browser.evaluate("document.getElementById('gone').hidden") == true
    });
}

#[test]
fn a_reload_widens_and_narrows_an_address_on_the_same_port() {
    let lab = office();
    lab.router
        .write("/run/token", "0123456789abcdef0123456789abcdef");
    let agent = lab.start_agent_with_config("[web]");
    let answers = || {
        ["9747/metrics", "9748"].map(|port| get(lab.client(), &format!("198.18.0.1:{port}")).0 != 0)
    };
    for (config, is_open) in [
        (format!("metrics = '0.0.0.0:9747'\n{ON_THE_LAN}"), true),
        ("[web]".into(), false),
    ] {
        lab.write_config(&config);
        agent.order("reload");
        wait_until("the ports to follow", || answers() == [is_open; 2]);
    }
}
