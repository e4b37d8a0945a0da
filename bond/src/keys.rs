//! Ed25519 keys, written as 32 bytes of Base64.

use std::io;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use derive_more::{Debug, Display};
use ring::hmac;
use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde::{Deserialize, Serialize};

const KEY_BYTES: usize = 32;

#[derive(Debug, thiserror::Error)]
#[error("a key is 44 characters of Base64, as `synrace keygen` makes them")]
pub struct NotAKey;

#[derive(
    Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
#[display("{}", BASE64_STANDARD.encode(_0))]
#[debug("{self}")]
pub struct PublicKey(pub(crate) [u8; KEY_BYTES]);

/// Has no `Display`, so that it cannot end up in a log by accident.
#[derive(Clone, Debug, PartialEq)]
#[debug("the private key of {public}")]
pub struct PrivateKey {
    pub(crate) seed: [u8; KEY_BYTES],
    public: PublicKey,
}

fn decode(text: &str) -> Result<[u8; KEY_BYTES], NotAKey> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let bytes = BASE64_STANDARD.decode(text).map_err(|_| NotAKey)?;
    bytes.try_into().map_err(|_| NotAKey)
}

impl PrivateKey {
    pub fn generate() -> io::Result<Self> {
        let seed = ring::rand::generate(&SystemRandom::new()).ok();
        (seed.and_then(|seed| Self::from_seed(seed.expose()).ok()))
            .ok_or_else(|| io::Error::other("the system gives no random numbers"))
    }

    pub(crate) fn from_seed(seed: [u8; KEY_BYTES]) -> Result<Self, NotAKey> {
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| NotAKey)?;
        let public = PublicKey(pair.public_key().as_ref().try_into().map_err(|_| NotAKey)?);
        Ok(Self { seed, public })
    }

    pub fn public(&self) -> PublicKey {
        self.public
    }

    /// A secret for one purpose, which stays the same across restarts.
    pub(crate) fn derive(&self, purpose: &str) -> hmac::Key {
        let root = hmac::Key::new(hmac::HMAC_SHA256, &self.seed);
        let derived = hmac::sign(&root, purpose.as_bytes());
        hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref())
    }

    /// The key as it is stored in its file.
    pub fn reveal(&self) -> String {
        BASE64_STANDARD.encode(self.seed)
    }
}

impl FromStr for PrivateKey {
    type Err = NotAKey;

    fn from_str(text: &str) -> Result<Self, NotAKey> {
        Self::from_seed(decode(text)?)
    }
}

impl FromStr for PublicKey {
    type Err = NotAKey;

    fn from_str(text: &str) -> Result<Self, NotAKey> {
        decode(text).map(Self)
    }
}

impl TryFrom<String> for PublicKey {
    type Error = NotAKey;

    fn try_from(text: String) -> Result<Self, NotAKey> {
        text.parse()
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first test vector of RFC 8032. Stored keys must keep their meaning.
    const PRIVATE: &str = "nWGxne/9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A=";
    const PUBLIC: &str = "11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=";

    #[test]
    fn a_stored_key_gives_its_public_key_however_it_was_saved() {
        for text in [PRIVATE.to_owned(), format!("\u{feff}{PRIVATE}\r\n")] {
            let key: PrivateKey = text.parse().unwrap();
            assert_eq!(key.public().to_string(), PUBLIC);
            assert_eq!(key.reveal(), PRIVATE);
            assert!(!format!("{key:?}").contains(PRIVATE));
        }
    }

    #[test]
    fn other_text_is_no_key() {
        for text in ["", "...", &PUBLIC[4..], &PUBLIC.repeat(2)] {
            assert!(text.parse::<PublicKey>().is_err());
        }
    }
}
