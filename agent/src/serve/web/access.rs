//! Who may see the status page.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::uri::Authority;
use subtle::ConstantTimeEq;

pub struct Access {
    pub token: Option<String>,
    pub names: Vec<String>,
}

impl Access {
    /// Another site could point its own name at the router, and have a visitor's browser read the page.
    pub fn knows_host(&self, headers: &HeaderMap) -> bool {
        let authority = headers
            .get(HOST)
            .and_then(|host| Authority::try_from(host.as_bytes()).ok());
        authority.is_some_and(|authority| {
            let host = authority
                .host()
                .trim_matches(['[', ']'])
                .trim_end_matches('.');
            host.parse::<IpAddr>().is_ok()
                || self
                    .names
                    .iter()
                    .any(|name| name.eq_ignore_ascii_case(host))
        })
    }

    /// A script sends the token as a bearer, and a browser as the password.
    pub fn has_token(&self, headers: &HeaderMap) -> bool {
        let given = || {
            let (scheme, credentials) =
                headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            if scheme.eq_ignore_ascii_case("bearer") {
                return Some(credentials.trim().to_owned());
            }
            let pair = String::from_utf8(STANDARD.decode(credentials.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.to_owned())
        };
        (self.token.as_ref()).is_none_or(|token| {
            given().is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into())
        })
    }
}
