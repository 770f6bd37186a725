//! Authorities and certificates in temporary files.

use std::path::PathBuf;
use std::{env, fs};

use farcall_link::transport::tcp::Tls;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub struct File(pub PathBuf);

impl File {
    pub fn new(text: &str) -> Self {
        let path = env::temp_dir().join(format!("farcall-{:x}.pem", u128::from_le_bytes(farcall_link::random())));
        fs::write(&path, text).unwrap();
        Self(path)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

fn authority(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

impl Authority {
    pub fn new(name: &str) -> Self {
        Self(CertifiedIssuer::self_signed(authority(name), KeyPair::generate().unwrap()).unwrap())
    }

    pub fn delegate(&self, name: &str) -> Self {
        Self(CertifiedIssuer::signed_by(authority(name), KeyPair::generate().unwrap(), &self.0).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate, for a name that no test dials, and its key.
    pub fn issue(&self, change: impl FnOnce(&mut CertificateParams)) -> (String, String) {
        let mut params = CertificateParams::new(["worker.invalid".to_owned()]).unwrap();
        change(&mut params);
        let key = KeyPair::generate().unwrap();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// The settings of a worker that has these and trusts this authority.
    pub fn trusted_by(&self, (certificate, key): (String, String)) -> Tls {
        Tls::load(&File::new(&certificate).0, &File::new(&key).0, &File::new(&self.pem()).0).unwrap()
    }

    pub fn member(&self) -> Tls {
        self.trusted_by(self.issue(|_| ()))
    }
}
