//! TLS. A Cluster or a sentinel may announce an address that the server's certificate does not have, so a
//! certificate also counts if it is for a host in the URL.

use crate::error::ConfigError;
use redis::ConnectionAddr;
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use std::{io, sync::Arc};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

/// Certificates and keys are in PEM.
#[derive(Default)]
pub struct TlsSettings {
    /// In place of the system's.
    pub roots: Option<Vec<u8>>,
    /// A chain and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub accepts_any_certificate: bool,
}

pub struct Tls(TlsConnector);

fn bad_certificate(part: &str, error: impl std::fmt::Display) -> ConfigError {
    ConfigError::new("certificate", format_args!("{part}: {error}"))
}

fn certificates(part: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let all = all.map_err(|error| bad_certificate(part, error))?;
    if all.is_empty() { Err(bad_certificate(part, "it has no certificate in PEM")) } else { Ok(all) }
}

impl Tls {
    pub fn new(settings: TlsSettings, in_url: &[ConnectionAddr]) -> Result<Self, ConfigError> {
        // rustls has no other way to ask whether it can choose a provider.
        #[allow(deprecated, reason = "it takes the provider that the program has chosen")]
        let builder = std::panic::catch_unwind(ClientConfig::builder).map_err(|_| {
            let cure =
                "rustls has no crypto provider, or several; call `CryptoProvider::install_default` first";
            ConfigError::new("tls", cure)
        })?;
        let mut roots = RootCertStore::empty();
        match &settings.roots {
            Some(pem) => certificates("the root", pem)?
                .into_iter()
                .try_for_each(|root| roots.add(root))
                .map_err(|error| bad_certificate("the root", error))?,
            None if settings.accepts_any_certificate => {}
            None => {
                let system = rustls_native_certs::load_native_certs();
                if roots.add_parsable_certificates(system.certs).0 == 0 {
                    let cure =
                        "install them, as with the package `ca-certificates`, or set a `root_certificate`";
                    tracing::warn!(errors = ?system.errors, "the system has no root certificates for Redis; {cure}");
                }
            }
        }
        let name = |address: &ConnectionAddr| match address {
            ConnectionAddr::Tcp(host, _) => ServerName::try_from(host.clone()).ok(),
            _ => None,
        };
        let verifier = Verifier {
            roots: (!settings.accepts_any_certificate).then_some(roots),
            names: in_url.iter().filter_map(name).collect(),
            algorithms: builder.crypto_provider().signature_verification_algorithms,
        };

        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let config = match &settings.identity {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| bad_certificate("the client's key", "it has no key in PEM"))?;
                builder
                    .with_client_auth_cert(certificates("the client's chain", chain)?, key)
                    .map_err(|error| bad_certificate("the client's key", error))?
            }
        };
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn connect(&self, host: &str, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.0.connect(ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, stream).await
    }
}

#[derive(Debug)]
struct Verifier {
    /// `None` if any certificate will do.
    roots: Option<RootCertStore>,
    names: Vec<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
            if self.names.iter().all(|name| verify_server_name(&certificate, name).is_err()) {
                verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
