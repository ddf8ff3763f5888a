//! Passwords as SCRAM-SHA-256 keeps them (RFC 5802): enough to check one, and too little to log in with.

use std::num::NonZeroU32;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::random::random_bytes;

const ITERATIONS: usize = 4096;

/// The keys and the salt are in base 64.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verifier {
    pub iterations: usize,
    pub salt: String,
    stored_key: String,
    server_key: String,
}

fn sign(key: &[u8], message: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message)
}

fn hash(bytes: &[u8]) -> String {
    BASE64.encode(digest::digest(&digest::SHA256, bytes))
}

fn salted_password(password: &str, salt: &[u8], iterations: usize) -> [u8; digest::SHA256_OUTPUT_LEN] {
    // As in PostgreSQL, a password that cannot be normalised is used as it is.
    let normalised = stringprep::saslprep(password).unwrap_or(password.into());
    let iterations = NonZeroU32::new(iterations as u32).unwrap_or(NonZeroU32::MIN);
    let mut salted = [0; digest::SHA256_OUTPUT_LEN];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, salt, normalised.as_bytes(), &mut salted);
    salted
}

impl Verifier {
    /// The verifier for a password. What psql's `\password` sends is one already, and is taken as it is.
    pub fn new(password: &str) -> Result<Self> {
        let parts: Vec<_> = password.strip_prefix("SCRAM-SHA-256$").unwrap_or_default().split(['$', ':']).collect();
        Ok(match parts[..] {
            [iterations, salt, stored_key, server_key] if let Ok(iterations @ 1..=1_000_000) = iterations.parse() => {
                Self { iterations, salt: salt.into(), stored_key: stored_key.into(), server_key: server_key.into() }
            }
            _ => Self::salted(password, &random_bytes::<16>()?, ITERATIONS),
        })
    }

    fn salted(password: &str, salt: &[u8], iterations: usize) -> Self {
        let salted = salted_password(password, salt, iterations);
        let stored_key = hash(sign(&salted, b"Client Key").as_ref());
        let server_key = sign(&salted, b"Server Key");
        Self { iterations, salt: BASE64.encode(salt), stored_key, server_key: BASE64.encode(server_key) }
    }

    /// A verifier that no password fits, and that looks the same each time, so that a name cannot be told to be unknown.
    pub fn decoy(secret: &[u8], name: &str) -> Self {
        let salt = BASE64.encode(&sign(secret, name.as_bytes()).as_ref()[..16]);
        Self { iterations: ITERATIONS, salt, stored_key: String::new(), server_key: String::new() }
    }

    pub fn accepts(&self, password: &str) -> bool {
        Self::salted(password, &BASE64.decode(&self.salt).unwrap_or_default(), self.iterations) == *self
    }

    /// The server's signature of the `exchange`, if the client's `proof` of it holds.
    pub fn check_proof(&self, exchange: &str, proof: &str) -> Option<String> {
        let signed = |key: &str| Some(sign(&BASE64.decode(key).ok()?, exchange.as_bytes()));
        let proof = BASE64.decode(proof).ok()?;
        let signature = signed(&self.stored_key)?;
        let client_key: Vec<u8> = proof.iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
        if hash(&client_key) != self.stored_key {
            return None;
        }
        signed(&self.server_key).map(|signature| BASE64.encode(signature))
    }
}
