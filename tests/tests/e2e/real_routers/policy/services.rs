//! Small servers for the protocols that need a helper, and the steps that their clients take.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use socket2::Type;
use synrace_lab::{Family, Host, Lab, addresses};

use crate::traffic::sockets::{join, listen, socket, tcp, udp};

/// More than two blocks of TFTP, and less than three.
const FILE: [u8; 1200] = [b'x'; 1200];

/// Has curl fetch the file while `serve` runs, and returns the link by which the server saw it come.
#[track_caller]
fn fetch(lab: &Lab, host: &Host, arguments: &str, serve: impl FnOnce() -> IpAddr + Send) -> u8 {
    let (outcome, client) = thread::scope(|scope| {
        let server = scope.spawn(serve);
        let command = format!("curl --disable -sSg --noproxy * --max-time 30 {arguments}");
        (host.try_run(&command), server.join())
    });
    assert!(
        outcome.stdout.as_bytes() == FILE,
        "{arguments}: {outcome:?}"
    );
    lab.wan_of(client.unwrap())
}

pub struct Ftp(TcpListener);

impl Ftp {
    pub fn on(lab: &Lab, family: Family) -> Self {
        Self(listen(&lab.server, (addresses::server(family), 21)))
    }

    #[track_caller]
    pub fn fetch(&self, lab: &Lab, host: &Host, is_active: bool) -> u8 {
        let mode = if is_active { "--ftp-port -" } else { "" };
        let arguments = format!("{mode} ftp://{}/file", self.0.local_addr().unwrap());
        fetch(lab, host, &arguments, || self.serve(lab))
    }

    /// Like most servers, it exchanges data only with the address that it is talking to.
    fn serve(&self, lab: &Lab) -> IpAddr {
        let (mut control, client) = self.0.accept().unwrap();
        let own = self.0.local_addr().unwrap().ip();
        let (passive, mut active) = (listen(&lab.server, (own, 0)), None);
        let lines = BufReader::new(control.try_clone().unwrap()).lines();
        let mut say = |line: &str| control.write_all(format!("{line}\r\n").as_bytes()).unwrap();
        say("220 ready");
        for line in lines.map_while(Result::ok) {
            let fields: Vec<_> = line.split([' ', '|']).collect();
            match fields[..] {
                ["USER", ..] => say("230 welcome"),
                ["PWD"] => say("257 \"/\""),
                ["EPRT", _, _, address, port, _] if address.parse() == Ok(client.ip()) => {
                    active = Some(SocketAddr::new(client.ip(), port.parse().unwrap()));
                    say("200 noted");
                }
                ["EPSV"] => {
                    let port = passive.local_addr().unwrap().port();
                    say(&format!("229 listening (|||{port}|)"));
                }
                ["TYPE", _] => say("200 noted"),
                ["RETR", _] => {
                    say("150 sending");
                    let mut data: TcpStream = match active {
                        Some(to) => {
                            let socket = tcp(&lab.server, (own, 0));
                            socket.connect(&to.into()).unwrap();
                            socket.into()
                        }
                        None => passive.accept().unwrap().0,
                    };
                    assert_eq!(data.peer_addr().unwrap().ip(), client.ip());
                    data.write_all(&FILE).unwrap();
                    drop(data);
                    say("226 sent");
                }
                ["QUIT"] => say("221 goodbye"),
                _ => say("500 refused"),
            }
        }
        client.ip()
    }
}

/// The server answers from a new port.
#[track_caller]
pub fn fetch_by_tftp(lab: &Lab, family: Family) -> u8 {
    let address = SocketAddr::new(addresses::server(family), 69);
    let (door, data) = (
        udp(&lab.server, address),
        udp(&lab.server, (address.ip(), 0)),
    );
    let arguments = format!("--tftp-no-options tftp://{address}/file");
    fetch(lab, lab.client(), &arguments, || {
        let (_, client) = door.recv_from(&mut [0; 600]).unwrap();
        for (number, block) in (1..).zip(FILE.chunks(512)) {
            let message = [&[0, 3, 0, number], block].concat();
            data.send_to(&message, client).unwrap();
            assert_eq!(data.recv_from(&mut [0; 4]).unwrap(), (4, client));
        }
        client.ip()
    })
}

pub struct Phone {
    socket: UdpSocket,
    registrar: UdpSocket,
}

impl Phone {
    pub fn on(lab: &Lab, family: Family) -> Self {
        let registrar = udp(&lab.server, (addresses::server(family), 5060));
        registrar.set_nonblocking(true).unwrap();
        let socket = udp(lab.client(), (addresses::client(family, 1), 5060));
        Self { socket, registrar }
    }

    /// Registers once more. Returns the link of an earlier request that has arrived, if that gave
    /// the address that it came from as its contact.
    pub fn register(&self, lab: &Lab) -> Option<u8> {
        let [own, registrar] = [&self.socket, &self.registrar].map(|s| s.local_addr().unwrap());
        let request = format!(
            "REGISTER sip:example SIP/2.0\r\nVia: SIP/2.0/UDP {own}\r\nCSeq: 1 REGISTER\r\n\
             Contact: <sip:phone@{own}>\r\nExpires: 60\r\nContent-Length: 0\r\n\r\n"
        );
        self.socket.send_to(request.as_bytes(), registrar).unwrap();
        let mut text = [0; 600];
        let (_, source) = self.registrar.recv_from(&mut text).ok()?;
        let contact = format!("<sip:phone@{source}>");
        (String::from_utf8_lossy(&text).contains(&contact)).then(|| lab.wan_of(source.ip()))
    }
}

/// Sets up a PPTP call, and has the server send the first packet of its GRE tunnel.
#[track_caller]
pub fn call_by_pptp(lab: &Lab) -> u8 {
    const GRE: i32 = 47;
    let (server, any) = (addresses::server(Family::V4), Family::V4.any());
    let listener = listen(&lab.server, (server, 1723));
    let (call, seen_as) = join(
        tcp(lab.client(), (any, 0)),
        (server, 1723).into(),
        &listener,
    );
    let pass = |mut from: &TcpStream, mut to: &TcpStream, kind: u8, length: u8, body: &[u8]| {
        let mut message = [
            &[0, length, 0, 1, 0x1a, 0x2b, 0x3c, 0x4d, 0, kind, 0, 0],
            body,
        ]
        .concat();
        message.resize(length.into(), 0);
        from.write_all(&message).unwrap();
        to.read_exact(&mut message).unwrap();
        [message[12], message[13]]
    };
    let (clients_id, servers_id) = ([0, 7], [0, 9]);
    pass(&call.client, &call.server, 1, 156, &[1, 0]);
    pass(&call.server, &call.client, 2, 156, &[1, 0, 1]);
    let translated_id = pass(&call.client, &call.server, 7, 168, &clients_id);
    let accepted = [servers_id, translated_id, [1, 0]].concat();
    pass(&call.server, &call.client, 8, 32, &accepted);

    let at_server = UdpSocket::from(socket(&lab.server, (server, 0), Type::RAW, GRE));
    let at_client = UdpSocket::from(socket(lab.client(), (any, 0), Type::RAW, GRE));
    let tunnel = |from: &UdpSocket, destination: IpAddr, to: &UdpSocket, id: [u8; 2]| {
        let header = [[0x30, 1], [0x88, 0x0b], [0, 0], id, [0, 0], [0, 1]].concat();
        from.send_to(&header, (destination, 0)).unwrap();
        let mut packet = [0; 32];
        let (_, source) = to.recv_from(&mut packet).expect("GRE arrives");
        (source.ip(), [packet[26], packet[27]])
    };
    assert_eq!(
        tunnel(&at_server, seen_as, &at_client, translated_id),
        (server, clients_id)
    );
    assert_eq!(
        tunnel(&at_client, server, &at_server, servers_id),
        (seen_as, servers_id)
    );
    lab.wan_of(seen_as)
}
