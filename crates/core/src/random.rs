//! Random bytes for salts and tokens.

use ring::rand::{SecureRandom, SystemRandom};

use crate::{Error, Result};

/// Bytes that nobody can guess.
pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|error| Error::io("get random numbers", error))?;
    Ok(bytes)
}
