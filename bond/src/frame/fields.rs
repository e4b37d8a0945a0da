//! The fields that frames are made of.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut, Bytes, TryGetError};
use serde::de::DeserializeOwned;
use serde::de::value::{Error, U32Deserializer};

/// A frame starts with its kind and its length.
pub const HEADER: usize = 3;
/// Stream numbers and offsets have 48 bits.
pub const U48: usize = 6;

#[derive(Debug, PartialEq)]
pub struct Malformed;

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self
    }
}

pub fn take(from: &mut Bytes, length: usize) -> Result<Bytes, Malformed> {
    let fits = length <= from.len();
    fits.then(|| from.split_to(length)).ok_or(Malformed)
}

/// Reads an enum whose code is its variant's position, which is how serde numbers variants.
pub fn get_variant<T: DeserializeOwned>(body: &mut Bytes) -> Result<T, Malformed> {
    let code = U32Deserializer::<Error>::new(body.try_get_u8()?.into());
    T::deserialize(code).map_err(|_| Malformed)
}

pub fn get_link(body: &mut Bytes) -> Result<String, Malformed> {
    let length = usize::from(body.try_get_u8()?);
    let name = String::from_utf8(take(body, length)?.into()).map_err(|_| Malformed)?;
    ((1..=64).contains(&length).then_some(name)).ok_or(Malformed)
}

pub fn put_address(out: &mut Vec<u8>, address: IpAddr) {
    match address {
        IpAddr::V4(v4) => {
            out.put_u8(4);
            out.put_u32(v4.into());
        }
        IpAddr::V6(v6) => {
            out.put_u8(6);
            out.put_u128(v6.into());
        }
    }
}

pub fn get_address(body: &mut Bytes) -> Result<IpAddr, Malformed> {
    match body.try_get_u8()? {
        4 => Ok(Ipv4Addr::from(body.try_get_u32()?).into()),
        6 => Ok(Ipv6Addr::from(body.try_get_u128()?).into()),
        _ => Err(Malformed),
    }
}

pub fn put_endpoint(out: &mut Vec<u8>, endpoint: SocketAddr) {
    put_address(out, endpoint.ip());
    out.put_u16(endpoint.port());
}

pub fn get_endpoint(body: &mut Bytes) -> Result<SocketAddr, Malformed> {
    Ok((get_address(body)?, body.try_get_u16()?).into())
}
