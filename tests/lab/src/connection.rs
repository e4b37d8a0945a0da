//! A TCP connection through the router with both of its ends in the test's hands.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt::TcpRepair};
use socket2::{Domain, SockRef, Socket, Type};

use crate::wait::patience;
use crate::{Family, Host, Lab, Repeating, addresses, ms, seeded_bytes};

pub struct Connection {
    pub client: TcpStream,
    pub server: TcpStream,
    /// The number of the link that carries it.
    pub wan: u8,
}

impl Host {
    /// Connects from `source_port`, or from any port if that is 0.
    pub fn dial(&self, source_port: u16, destination: SocketAddr) -> io::Result<TcpStream> {
        let socket =
            self.enter(|| Socket::new(Domain::for_address(destination), Type::STREAM, None))?;
        if source_port != 0 {
            socket.set_reuse_address(true)?;
            socket
                .bind(&SocketAddr::new(Family::of(destination.ip()).any(), source_port).into())?;
        }
        socket.connect_timeout(&destination.into(), patience())?;
        Ok(socket.into())
    }
}

impl Lab {
    /// Listens on a free port of the server's first address.
    pub fn listen(&self, family: Family) -> TcpListener {
        self.listen_on(addresses::server(family))
    }

    pub fn listen_on(&self, address: IpAddr) -> TcpListener {
        let listener = self
            .server
            .enter(|| TcpListener::bind((address, 0)))
            .expect("listen on the server");
        SockRef::from(&listener)
            .set_read_timeout(Some(patience()))
            .expect("bound the wait in accept");
        listener
    }

    /// Connects the first client to a new port of the server.
    #[track_caller]
    pub fn connect(&self, family: Family) -> Connection {
        self.connect_from(self.client(), 0, &self.listen(family))
    }

    #[track_caller]
    pub fn connect_from(
        &self,
        host: &Host,
        source_port: u16,
        listener: &TcpListener,
    ) -> Connection {
        Connection::open(host, source_port, listener, |source| self.wan_of(source))
    }

    /// Opens one connection after another to `server`, and exchanges `length` bytes on each.
    pub fn keep_connecting(&self, server: IpAddr, length: usize) -> Repeating {
        let (host, listener) = (self.client().clone(), self.listen_on(server));
        Repeating::start(move |_| {
            // Nobody asks which link it took.
            let connection = Connection::open(&host, 0, &listener, |_| 0);
            connection.exchange(length);
            connection.close();
            thread::sleep(ms(20));
        })
    }
}

impl Connection {
    #[track_caller]
    fn open(
        host: &Host,
        source_port: u16,
        listener: &TcpListener,
        wan_of: impl Fn(IpAddr) -> u8,
    ) -> Connection {
        let destination = listener.local_addr().expect("a listener has an address");
        let client = host
            .dial(source_port, destination)
            .expect("connect to the server");
        let (server, peer) = listener.accept().expect("accept the connection");
        for end in [&client, &server] {
            end.set_nodelay(true).expect("send at once");
            end.set_read_timeout(Some(patience())).expect("bound reads");
            end.set_write_timeout(Some(patience()))
                .expect("bound writes");
        }
        Connection {
            client,
            server,
            wan: wan_of(peer.ip()),
        }
    }

    /// Sends as fast as CUBIC will, which fills the link's queue.
    pub fn keep_uploading(self) -> [Repeating; 2] {
        let Self {
            mut client,
            mut server,
            ..
        } = self;
        (SockRef::from(&client).set_tcp_congestion(b"cubic")).expect("choose CUBIC");
        client
            .set_write_timeout(Some(ms(50)))
            .expect("bound writes");
        server.set_read_timeout(Some(ms(50))).expect("bound reads");
        [
            Repeating::start(move |_| drop(client.write(&[0; 16_384]))),
            Repeating::start(move |_| drop(server.read(&mut [0; 16_384]))),
        ]
    }

    /// The client's own address and port.
    pub fn source(&self) -> SocketAddr {
        self.client
            .local_addr()
            .expect("a connection has an address")
    }

    /// Sends `length` bytes up and then as many down, and checks them all.
    #[track_caller]
    pub fn exchange(&self, length: usize) {
        let sent = seeded_bytes(length);
        for (mut from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            let mut received = vec![0; length];
            let arrival = thread::scope(|scope| {
                scope.spawn(|| from.write_all(&sent));
                to.read_exact(&mut received)
            });
            arrival.expect("the bytes arrive");
            assert!(received == sent, "the {length} bytes arrived damaged");
        }
    }

    /// Closes with a FIN each way, and checks that both arrive.
    #[track_caller]
    pub fn close(self) {
        // The server goes first, so that no TIME-WAIT keeps the client from reusing its port.
        for (from, mut to) in [(&self.server, &self.client), (&self.client, &self.server)] {
            from.shutdown(Shutdown::Write).expect("send a FIN");
            assert_eq!(to.read(&mut [0]).expect("the FIN arrives"), 0);
        }
    }

    /// Frees both sockets without a packet, so that to the router the connection stays open.
    pub fn abandon(self) {
        for end in [&self.client, &self.server] {
            setsockopt(end, TcpRepair, &1).expect("silence the socket");
        }
    }

    /// Aborts from the client, and checks that the RST arrives.
    #[track_caller]
    pub fn reset(mut self) {
        SockRef::from(&self.client)
            .set_linger(Some(Duration::ZERO))
            .expect("make closing abort");
        drop(self.client);
        let outcome = self.server.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(outcome, Err(io::ErrorKind::ConnectionReset));
    }
}
