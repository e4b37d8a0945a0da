//! The memory that the proxy takes for many open streams.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::SockRef;
use synrace_lab::PATIENCE;
use synrace_testbed::{Carrier, Testbed};

use super::speed::add_memory;
use crate::report::Report;

const STREAMS: usize = 10_000;
/// Enough for a stream to need its buffers.
const MESSAGE_BYTES: usize = 16 << 10;
/// Each stream is used when it is opened, and again once all are open.
const PASSES: usize = 2;

pub fn measure(report: &mut Report) {
    let bed = Testbed::unshaped(Carrier::BoostUnmarked);
    // Only now, so that synrace does not inherit it.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("read the limit of open files");
    setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("raise the limit of open files");
    let (listener, address) = bed.listen();
    thread::scope(|scope| {
        let server = scope.spawn(|| echo(&listener));
        (bed.near_end().enter(|| ask(address))).expect("every stream opens and answers");
        let served = server.join().expect("the server does not panic");
        served.expect("every stream reaches the server");
    });
    add_memory(report, "Proxy, 10,000 streams", &bed);
}

fn ask(server: SocketAddr) -> io::Result<()> {
    let open = || TcpStream::connect_timeout(&server, PATIENCE);
    let (question, mut answer) = (
        synrace_lab::seeded_bytes(MESSAGE_BYTES),
        vec![0; MESSAGE_BYTES],
    );
    use_streams(open, |mut stream| {
        stream.write_all(&question)?;
        stream.read_exact(&mut answer)?;
        assert!(answer == question, "an echo is damaged");
        Ok(())
    })
}

fn echo(listener: &TcpListener) -> io::Result<()> {
    // A table of files of its own, as both ends together may pass even the hard limit.
    unshare(CloneFlags::CLONE_FILES)?;
    SockRef::from(listener).set_read_timeout(Some(PATIENCE))?;
    let mut message = vec![0; MESSAGE_BYTES];
    use_streams(
        || Ok(listener.accept()?.0),
        |mut stream| {
            stream.read_exact(&mut message)?;
            stream.write_all(&message)
        },
    )
}

fn use_streams(
    open: impl Fn() -> io::Result<TcpStream>,
    mut exchange: impl FnMut(&TcpStream) -> io::Result<()>,
) -> io::Result<()> {
    let mut streams = Vec::new();
    for index in (0..STREAMS).cycle().take(PASSES * STREAMS) {
        if index == streams.len() {
            let stream = open()?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            streams.push(stream);
        }
        exchange(&streams[index])?;
    }
    Ok(())
}
