//! TLS to PostgreSQL, as its `sslmode` has it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::{Error, Result};

/// Who may have issued a server's certificate.
#[derive(Debug, PartialEq, Eq)]
pub enum Roots {
    System,
    File(PathBuf),
}

/// How much of a server's certificate is checked.
#[derive(Debug, PartialEq, Eq)]
pub enum Verification {
    Nothing,
    Issuer(PathBuf),
    IssuerAndName(Roots),
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path)
        .map_err(|error| Error::io(format_args!("read the trusted certificates in {}", path.display()), error))?;
    Ok(certificates.flatten().collect())
}

impl Verification {
    pub fn configuration(&self) -> Result<ClientConfig> {
        let failed = |error: &dyn std::fmt::Display| Error::io("set up TLS", error);
        let provider = crate::connectors::remote::cryptography();
        let roots = match self {
            Self::Nothing => Vec::new(),
            Self::Issuer(path) | Self::IssuerAndName(Roots::File(path)) => read_certificates(path)?,
            Self::IssuerAndName(Roots::System) => rustls_native_certs::load_native_certs().certs,
        };
        let mut chain = None;
        if *self != Self::Nothing {
            let mut trusted = RootCertStore::empty();
            trusted.add_parsable_certificates(roots.iter().cloned());
            let builder = WebPkiServerVerifier::builder_with_provider(trusted.into(), provider.clone());
            chain = Some(builder.build().map_err(|error| failed(&error))?);
        }
        let checks_name = matches!(self, Self::IssuerAndName(_));
        let verifier = Verifier { chain, roots, checks_name, provider: provider.clone() };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| failed(&error))?;
        Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
    }
}

#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    roots: Vec<CertificateDer<'static>>,
    checks_name: bool,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        others: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext, Other};
        match self.chain.as_ref().map(|chain| chain.verify_server_cert(own, others, name, ocsp, now)) {
            Some(Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })))
                if !self.checks_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            // A self-signed certificate, as PostgreSQL's manual makes it, calls itself a CA, which webpki refuses.
            Some(Err(rustls::Error::InvalidCertificate(Other(_)))) => {
                if self.roots.iter().all(|root| root.as_ref() != own.as_ref()) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                if self.checks_name {
                    verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                }
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict.unwrap_or(Ok(ServerCertVerified::assertion())),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, own, signed, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, own, signed, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
