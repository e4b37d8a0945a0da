//! However many clients dawdle, the next one is served at once, and the descriptors stay bounded.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread::sleep;

use socket2::{Domain, Socket, Type};
use synrace_lab::{Host, Hub, PATIENCE, ms};

use crate::bond::sites::two_veths;

const PLACES: usize = 64;
const SCRAPE: &str = "GET /metrics HTTP/1.1\r\nHost: router\r\n\r\n";
const STATUS: &str = "\"status\"\n";

fn to_metrics(host: &Host) -> Socket {
    (host.enter(|| TcpStream::connect("127.0.0.1:9747").unwrap())).into()
}

fn to_control(host: &Host) -> Socket {
    (host.enter(|| UnixStream::connect("/run/synrace/control.sock").unwrap())).into()
}

fn ask(mut socket: Socket, request: &str) -> String {
    let mut reply = String::new();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(request.as_bytes()).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    reply
}

/// Every other one stays silent, and the rest stop half-way through `request`.
fn dawdlers(connect: impl Fn() -> Socket, request: &str) -> Vec<Socket> {
    let dawdle = |number: usize| {
        let socket = connect();
        socket.send(&request.as_bytes()[..number % 2 * 5]).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    };
    (0..=2 * PLACES).map(dawdle).collect()
}

fn is_open(mut socket: &Socket) -> bool {
    (socket.read(&mut [0])).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn dawdlers_make_way_at_a_router_and_at_a_hub() {
    let lab = two_veths().build();
    let _agent = lab.start_agent("");
    let _hub = Hub::start(lab.hub(), lab.write_hub_config(&[&lab.router]));
    for host in [&lab.router, lab.hub()] {
        for (connect, request, expected) in [
            (to_metrics as fn(&Host) -> Socket, SCRAPE, "synrace_"),
            (to_control, STATUS, "version"),
        ] {
            let dawdlers = dawdlers(|| connect(host), request);
            assert!(ask(connect(host), request).contains(expected));
            // Had the request waited for one to time out, all but the last would follow within this time.
            sleep(ms(200));
            let open = dawdlers.iter().filter(|socket| is_open(socket)).count();
            assert!((PLACES / 4..PLACES).contains(&open), "{open} are open");
        }
    }
}

#[test]
fn a_flood_pushes_out_neither_another_address_nor_a_whole_request() {
    let lab = two_veths().build();
    let _agent = lab.start_agent("");
    let address = |text: &str| text.parse::<SocketAddr>().unwrap().into();
    let distant = (lab.router).enter(|| Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
    distant.bind(&address("127.0.0.2:0")).unwrap();
    distant.connect(&address("127.0.0.1:9747")).unwrap();
    let _dawdlers = dawdlers(|| to_metrics(&lab.router), SCRAPE);
    assert!(ask(to_metrics(&lab.router), SCRAPE).contains("synrace_flows"));
    assert!(ask(distant, SCRAPE).contains("synrace_flows"));

    // None of these reads its reply until all have asked.
    let asking = (0..=PLACES).map(|_| {
        let socket = to_metrics(&lab.router);
        socket.send(SCRAPE.as_bytes()).unwrap();
        socket
    });
    for socket in asking.collect::<Vec<_>>() {
        assert!(ask(socket, "").contains("synrace_flows"));
    }
}
