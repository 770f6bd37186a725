//! Mutual TLS 1.3 between workers.
//!
//! Each end trusts any certificate that its authority signed. Names are not compared, since a worker's
//! address is known only once it runs. A certificate that lists its purposes must list both server
//! and client authentication.

mod stream;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs, io};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore};
use rustls::{ServerConfig, ServerConnection, SignatureScheme};

use crate::transport::Stream;
use stream::TlsStream;

/// A worker's certificate and key, and the authority that it trusts.
#[derive(Clone)]
pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

fn unusable(what: &str, path: &Path, cause: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("cannot use the TLS {what} {}: {cause}", path.display()))
}

/// The items of one type in a PEM file, of which there is at least one.
fn read_pem<T: PemObject>(what: &str, path: &Path, item: &str) -> io::Result<Vec<T>> {
    let bytes = fs::read(path).map_err(|error| unusable(what, path, error))?;
    match T::pem_slice_iter(&bytes).collect::<Result<Vec<T>, pem::Error>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        // The parser's errors quote the file, which may hold a key.
        _ => Err(unusable(what, path, format!("it holds no {item} in PEM format"))),
    }
}

impl Tls {
    /// Reads PEM files: the worker's certificate followed by any intermediate ones, its key, and the
    /// certificates of one or more authorities.
    pub fn load(certificate: &Path, key: &Path, authority: &Path) -> io::Result<Self> {
        let chain: Vec<CertificateDer<'_>> = read_pem("certificate", certificate, "certificate")?;
        ParsedCertificate::try_from(&chain[0]).map_err(|error| unusable("certificate", certificate, error))?;
        let secret: PrivateKeyDer<'_> = read_pem("key", key, "unencrypted private key")?.swap_remove(0);
        let mut roots = RootCertStore::empty();
        for root in read_pem("authority", authority, "certificate")? {
            roots.add(root).map_err(|error| unusable("authority", authority, error))?;
        }
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far lighter to build than aws-lc")]
        let provider = Arc::new(crypto::ring::default_provider());
        let roots = Arc::new(roots);
        let bad_key = |error| match error {
            rustls::Error::InconsistentKeys(_) => {
                unusable("key", key, format!("it does not belong to the certificate {}", certificate.display()))
            }
            error => unusable("key", key, error),
        };

        let dialers = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build();
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(dialers.map_err(|error| unusable("authority", authority, error))?)
            .with_single_cert(chain.clone(), secret.clone_key())
            .map_err(bad_key)?;
        server.send_tls13_tickets = 0;

        let listeners = Arc::new(AnyName { roots, algorithms: provider.signature_verification_algorithms });
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(listeners)
            .with_client_auth_cert(chain, secret)
            .map_err(bad_key)?;
        client.resumption = Resumption::disabled();
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }

    /// The dialer's end of a session over `wire`.
    pub(super) fn dial(&self, wire: Arc<dyn Stream>) -> io::Result<Arc<dyn Stream>> {
        // rustls wants a name. An address is not sent, and `AnyName` ignores it.
        let session = ClientConnection::new(self.client.clone(), Ipv4Addr::UNSPECIFIED.into());
        Ok(Arc::new(TlsStream::new(wire, session.map_err(io::Error::other)?.into())))
    }

    /// The listener's end of a session over `wire`.
    pub(super) fn answer(&self, wire: Arc<dyn Stream>) -> io::Result<Arc<dyn Stream>> {
        let session = ServerConnection::new(self.server.clone());
        Ok(Arc::new(TlsStream::new(wire, session.map_err(io::Error::other)?.into())))
    }
}

/// Checks all that rustls checks of a server, except its name.
#[derive(Debug)]
struct AnyName {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &self.roots, intermediates, now, self.algorithms.all)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
