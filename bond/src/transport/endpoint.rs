//! The QUIC client of a router and the QUIC server of a hub, with their transport settings.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use noq_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use noq_proto::{
    ClientConfig, Endpoint, EndpointConfig, Incoming, MtuDiscoveryConfig,
    RandomConnectionIdGenerator, ServerConfig, TransportConfig, ValidationTokenConfig,
};

use super::congestion::Observer;
use super::subtunnel::{CONNECTION_ID_BYTES, Subtunnel};
use super::tls::PinnedKeys;
use super::udp::{SharedEndpoint, UdpSink};
use crate::keys::{PrivateKey, PublicKey};

const ETHERNET_MTU: u32 = 1500;
/// Holds the one datagram that is ever queued.
const SEND_BUFFER: usize = 4096;

/// The largest UDP payload on a link with `mtu`.
fn max_payload(mtu: u32, remote: IpAddr) -> u16 {
    let headers = match remote.to_canonical() {
        IpAddr::V4(_) => 28,
        IpAddr::V6(_) => 48,
    };
    mtu.min(ETHERNET_MTU).saturating_sub(headers) as u16
}

fn transport(observer: &Observer, max_payload: u16) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery
        .upper_bound(max_payload)
        // MSS clamping needs the exact MTU.
        .minimum_change(1)
        // A burst of congestion losses can pass for a black hole.
        .black_hole_cooldown(Duration::from_secs(1));
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(0u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .max_idle_timeout(None)
        .initial_rtt(Duration::from_millis(100))
        .mtu_discovery_config(Some(discovery))
        .datagram_receive_buffer_size(Some(64 << 10))
        .datagram_send_buffer_size(SEND_BUFFER)
        .congestion_controller_factory(Arc::new(observer.clone()));
    Arc::new(config)
}

/// The secret for stateless resets derives from the key, so a restarted hub can tell its routers at
/// once that their connections are gone.
fn endpoint_config(key: &PrivateKey, seed: u64) -> EndpointConfig {
    let mut config = EndpointConfig::new(Arc::new(key.derive("stateless reset")));
    let mut simulated_seed = [0; 32];
    simulated_seed[..8].copy_from_slice(&seed.to_le_bytes());
    config
        .rng_seed(cfg!(test).then_some(simulated_seed))
        .cid_generator(Arc::new(|| {
            Box::new(RandomConnectionIdGenerator::new(CONNECTION_ID_BYTES))
        }));
    config
}

/// Makes a router's connections.
pub struct Client {
    key: PrivateKey,
    crypto: Arc<QuicClientConfig>,
}

impl Client {
    pub fn new(key: &PrivateKey, hub_key: PublicKey) -> io::Result<Self> {
        let tls = (PinnedKeys::new(&[hub_key]).client(key)).map_err(io::Error::other)?;
        Ok(Self {
            key: key.clone(),
            crypto: Arc::new(tls.try_into().map_err(io::Error::other)?),
        })
    }

    pub fn connect(
        &self,
        now: Instant,
        hub: SocketAddr,
        (socket, mtu): (usize, u32),
        seed: u64,
    ) -> io::Result<Subtunnel> {
        let (observer, max_payload) = (Observer::default(), max_payload(mtu, hub.ip()));
        let mut settings = endpoint_config(&self.key, seed);
        (settings.max_udp_payload_size(max_payload))
            .map_err(|_| io::Error::other("its MTU is too small for 1,200 bytes of UDP"))?;
        let mut endpoint = Endpoint::new(Arc::new(settings), None, true);
        let mut config = ClientConfig::new(self.crypto.clone());
        config.transport_config(transport(&observer, max_payload));
        let made = (endpoint.connect(now, config, hub, "hub")).map_err(io::Error::other)?;
        let endpoint = SharedEndpoint::new(endpoint);
        let subtunnel = Subtunnel::new(now, endpoint, made, observer, socket, max_payload);
        Ok(subtunnel)
    }
}

/// Accepts a hub's connections, all on socket 0.
pub struct Server {
    pub endpoint: SharedEndpoint,
    config: ServerConfig,
    pins: Arc<PinnedKeys>,
}

impl Server {
    pub fn new(key: &PrivateKey, seed: u64) -> io::Result<Self> {
        let pins = PinnedKeys::new(&[]);
        let tls = pins.clone().server(key).map_err(io::Error::other)?;
        let crypto = QuicServerConfig::try_from(tls).map_err(io::Error::other)?;
        let mut config = ServerConfig::with_crypto(Arc::new(crypto));
        let mut tokens = ValidationTokenConfig::default();
        tokens.sent(0);
        config.validation_token_config(tokens);
        let settings = Arc::new(endpoint_config(key, seed));
        let endpoint = Endpoint::new(settings, Some(Arc::new(config.clone())), true);
        Ok(Self {
            endpoint: SharedEndpoint::new(endpoint),
            config,
            pins,
        })
    }

    pub fn pin(&self, keys: &[PublicKey]) {
        self.pins.replace(keys);
    }

    pub fn accept(
        &self,
        now: Instant,
        incoming: Incoming,
        udp: &mut dyn UdpSink,
    ) -> Option<Subtunnel> {
        let max_payload = max_payload(ETHERNET_MTU, incoming.remote_address().ip());
        let (observer, mut config) = (Observer::default(), self.config.clone());
        config.transport_config(transport(&observer, max_payload));
        let (mut refusal, endpoint) = (Vec::new(), self.endpoint.clone());
        let config = Some(Arc::new(config));
        let accepted = (endpoint.lock()).accept(incoming, now, &mut refusal, config);
        if let Some(response) = accepted.as_ref().err().and_then(|e| e.response.as_ref()) {
            udp.send(0, response, &refusal);
        }
        let made = accepted.ok()?;
        let subtunnel = Subtunnel::new(now, endpoint, made, observer, 0, max_payload);
        Some(subtunnel)
    }
}
