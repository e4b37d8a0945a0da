//! TLS 1.3 with raw public keys (RFC 7250). Each end accepts only its pinned keys.

use std::collections::HashSet;
use std::sync::{Arc, RwLock};

use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};

use crate::keys::{PrivateKey, PublicKey};

/// The ALPN, which names the protocol's version. A hub must keep offering every released one.
const PROTOCOL: &[u8] = b"synrace/1";

/// The DER that RFC 8410 puts before the 32 bytes of each kind of key.
const PUBLIC_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
const PRIVATE_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Debug)]
pub struct PinnedKeys {
    keys: RwLock<HashSet<PublicKey>>,
    provider: Arc<CryptoProvider>,
}

pub fn key_in(der: &[u8]) -> Option<PublicKey> {
    Some(PublicKey(der.strip_prefix(PUBLIC_PREFIX)?.try_into().ok()?))
}

impl PinnedKeys {
    pub fn new(keys: &[PublicKey]) -> Arc<Self> {
        // ring has no post-quantum key exchange, but unlike AWS-LC it builds in seconds.
        #[allow(deprecated)]
        let mut provider = ring::default_provider();
        // The fastest where AES has instructions, and the one that QUIC needs anyway.
        (provider.cipher_suites)
            .sort_by_key(|suite| *suite != ring::cipher_suite::TLS13_AES_128_GCM_SHA256);
        Arc::new(Self {
            keys: RwLock::new(keys.iter().copied().collect()),
            provider: Arc::new(provider),
        })
    }

    pub fn replace(&self, keys: &[PublicKey]) {
        if let Ok(mut pinned) = self.keys.write() {
            *pinned = keys.iter().copied().collect();
        }
    }

    pub fn client(self: Arc<Self>, key: &PrivateKey) -> Result<ClientConfig, Error> {
        let identity = AlwaysResolvesClientRawPublicKeys::new(identity(key)?);
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(self)
            .with_client_cert_resolver(Arc::new(identity));
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.enable_sni = false;
        config.resumption = rustls::client::Resumption::disabled();
        Ok(config)
    }

    pub fn server(self: Arc<Self>, key: &PrivateKey) -> Result<ServerConfig, Error> {
        let identity = AlwaysResolvesServerRawPublicKeys::new(identity(key)?);
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(self)
            .with_cert_resolver(Arc::new(identity));
        config.alpn_protocols = vec![PROTOCOL.into()];
        // A resumed handshake would skip the pins, and let a removed peer back in.
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    fn check(&self, der: &[u8]) -> Result<(), Error> {
        let is_pinned = |key| self.keys.read().is_ok_and(|keys| keys.contains(&key));
        match key_in(der).is_some_and(is_pinned) {
            true => Ok(()),
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }
}

fn identity(key: &PrivateKey) -> Result<Arc<CertifiedKey>, Error> {
    let private = PrivatePkcs8KeyDer::from([PRIVATE_PREFIX, &key.seed].concat());
    let public = [PUBLIC_PREFIX, &key.public().0].concat();
    let signer = ring::sign::any_eddsa_type(&private)?;
    Ok(Arc::new(CertifiedKey::new(vec![public.into()], signer)))
}

/// The methods that rustls's two traits have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for PinnedKeys {
    fn verify_server_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for PinnedKeys {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
