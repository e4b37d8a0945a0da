//! IP packets inside one MPTCP connection, as a VPN over TCP carries them, without encryption.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, poll};
use socket2::Socket;
use synrace_lab::emulator::{Device, Framing};
use synrace_lab::{Family, Host, Lab, Repeating, addresses, wait_until};

use super::routes::route_through;
use super::tcp::cubic_socket;
use super::{favour_measuring, mptcp};

const INTERFACE: &str = "mptcp0";
const PORT: u16 = 1194;

pub struct MptcpTunnel {
    _ends: [End; 2],
    /// Subflows can join only while it listens.
    _listener: Socket,
}

struct End {
    stream: Arc<TcpStream>,
    _pumps: [Repeating; 2],
}

impl MptcpTunnel {
    /// Between the router and the hub's host.
    pub fn start(lab: &Lab) -> MptcpTunnel {
        mptcp::enable(lab, lab.hub());
        let (listener, [near, far]) = connect(lab).expect("connect with MPTCP");
        let ends = [End::start(&lab.router, near), End::start(lab.hub(), far)];
        route_through(lab, INTERFACE);
        // Further subflows are opened only once data has passed.
        lab.download(Family::V4, 1);
        wait_until("a subflow on every link", || {
            lab.hub().counter("MPTcpExt", "MPJoinAckRx") + 1 >= lab.wans.len() as u64
        });
        MptcpTunnel {
            _ends: ends,
            _listener: listener,
        }
    }
}

fn connect(lab: &Lab) -> io::Result<(Socket, [TcpStream; 2])> {
    let address = SocketAddr::new(addresses::hub(Family::V4), PORT).into();
    let [near, listener] = [&lab.router, lab.hub()].map(|host| host.enter(|| cubic_socket(true)));
    let (near, listener) = (near?, listener?);
    listener.bind(&address)?;
    listener.listen(8)?;
    near.connect(&address)?;
    let far = listener.accept()?.0;
    Ok((listener, [near.into(), far.into()]))
}

impl End {
    fn start(host: &Host, stream: TcpStream) -> End {
        let device = Arc::new(Device::create(host, INTERFACE, Framing::BareIp));
        let stream = Arc::new(stream);
        let (source, sink) = (Arc::clone(&device), Arc::clone(&stream));
        let mut reader = BufReader::new(stream.try_clone().expect("share the socket"));
        // Both fail only once the tunnel is being taken down.
        let pumps = [
            pump(move || wrap(&source, &sink)),
            pump(move || unwrap(&mut reader, &device)),
        ];
        End {
            stream,
            _pumps: pumps,
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn pump(mut step: impl FnMut() -> io::Result<()> + Send + 'static) -> Repeating {
    Repeating::start(move |round| {
        if round == 0 {
            favour_measuring([]);
        }
        let _ = step();
    })
}

/// Sends the packets that wait, each after its length.
fn wrap(device: &Device, mut stream: &TcpStream) -> io::Result<()> {
    poll(
        &mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)],
        100_u8,
    )?;
    let (mut packet, mut batch) = ([0; 1500], Vec::new());
    while batch.len() < 1 << 16
        && let Ok(length) = nix::unistd::read(device, &mut packet)
    {
        batch.extend((length as u16).to_be_bytes());
        batch.extend(&packet[..length]);
    }
    stream.write_all(&batch)
}

fn unwrap(stream: &mut impl Read, device: &Device) -> io::Result<()> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut packet = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut packet)?;
    nix::unistd::write(device, &packet)?;
    Ok(())
}
