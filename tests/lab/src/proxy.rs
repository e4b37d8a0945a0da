//! An ISP that completes TCP handshakes itself, as a carrier's proxy or a captive portal does.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use socket2::SockRef;

use crate::throttle::Throttle;
use crate::{Family, Host};

const PORT: u16 = 3128;
const PORTAL_ANSWER: &[u8] = b"HTTP/1.1 302 Found\r\nLocation: http://portal.invalid/login\r\n\
    Content-Length: 0\r\nConnection: close\r\n\r\n";

/// What happens to a connection after the ISP has accepted it. UDP and ICMP pass as ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// Relays to the real server. All connections and both directions share the rate.
    SlowRelay { bits_per_second: u64 },
    /// Acknowledges whatever it is sent, and says nothing.
    Silent,
    /// Answers the first bytes with an HTTP redirect, on any port, and closes.
    CaptivePortal,
    /// Likewise, but with a login page of 30 kB.
    WholePage,
}

/// Intercepts new connections until dropped.
pub(crate) struct Interceptor {
    isp: Host,
    listener: TcpListener,
}

impl Interceptor {
    pub fn start(isp: &Host, proxy: Proxy) -> Interceptor {
        let listener = isp.enter(|| listen(proxy)).expect("start the proxy");
        isp.nft(&format!(
            r#"table inet proxy {{
                chain prerouting {{
                    type nat hook prerouting priority dstnat;
                    iifname "customer" meta l4proto tcp redirect to :{PORT}
                }}
            }}"#
        ));
        Interceptor {
            isp: isp.clone(),
            listener,
        }
    }
}

impl Drop for Interceptor {
    fn drop(&mut self) {
        // The empty chain stays, or the connections already accepted would lose their translation.
        self.isp.try_run("nft flush table inet proxy");
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn listen(proxy: Proxy) -> io::Result<TcpListener> {
    let listener = TcpListener::bind((Family::V6.any(), PORT))?;
    SockRef::from(&listener).set_tcp_congestion(b"cubic")?;
    // So that an upload soon feels the relay's rate.
    SockRef::from(&listener).set_recv_buffer_size(32 * 1024)?;
    let serve: Arc<dyn Fn(TcpStream) -> io::Result<()> + Send + Sync> = match proxy {
        Proxy::SlowRelay { bits_per_second } => {
            let throttle = Throttle::new(bits_per_second);
            Arc::new(move |client| relay(&client, &throttle))
        }
        Proxy::Silent => Arc::new(|client| discard(&client)),
        Proxy::CaptivePortal => Arc::new(|client| answer(&client, PORTAL_ANSWER)),
        Proxy::WholePage => {
            let head = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n";
            let page = head.to_owned() + &"<p>Please pay</p>\n".repeat(1700);
            Arc::new(move |client| answer(&client, page.as_bytes()))
        }
    };
    let acceptor = listener.try_clone()?;
    thread::spawn(move || {
        while let Ok((client, _)) = acceptor.accept() {
            let serve = Arc::clone(&serve);
            // A broken connection is for the client's side of the test to report.
            thread::spawn(move || serve(client));
        }
    });
    Ok(listener)
}

fn discard(mut client: &TcpStream) -> io::Result<()> {
    io::copy(&mut client, &mut io::sink()).map(drop)
}

fn answer(mut client: &TcpStream, response: &[u8]) -> io::Result<()> {
    client.read_exact(&mut [0])?;
    client.write_all(response)?;
    client.shutdown(Shutdown::Write)?;
    // Closing with bytes unread would send an RST.
    discard(client)
}

fn relay(client: &TcpStream, throttle: &Throttle) -> io::Result<()> {
    let wanted = match Family::of(client.peer_addr()?.ip().to_canonical()) {
        Family::V4 => SockRef::from(client).original_dst_v4()?,
        Family::V6 => SockRef::from(client).original_dst_v6()?,
    };
    let server = TcpStream::connect(wanted.as_socket().ok_or(io::ErrorKind::InvalidInput)?)?;
    thread::scope(|scope| {
        for (from, to) in [(client, &server), (&server, client)] {
            scope.spawn(move || match pump(from, to, throttle) {
                Ok(()) => to.shutdown(Shutdown::Write),
                Err(_) => to.shutdown(Shutdown::Both),
            });
        }
    });
    Ok(())
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, throttle: &Throttle) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = [0; 2800];
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        throttle.admit(length);
        to.write_all(&buffer[..length])?;
    }
}
