//! The group's secret. Its bytes appear in no error.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use farcall_proto::handshake::Secret;

use super::Variables;
use crate::Error;

/// The most that a secret's file may hold. Without a limit, `/dev/urandom` would be read for ever.
const LARGEST_FILE: u64 = 16 << 20;

pub(super) fn from_variables(variables: &Variables) -> Result<Secret, Error> {
    match (variables.raw("FARCALL_SECRET"), variables.path("FARCALL_SECRET_FILE")) {
        (None, None) => Ok(Secret::default()),
        (Some(secret), None) => from_bytes(secret.as_encoded_bytes(), "FARCALL_SECRET"),
        (None, Some(path)) => {
            let source = format!("FARCALL_SECRET_FILE {path:?}");
            let bytes = read(&path).map_err(|error| Error::Start(format!("cannot read {source}: {error}")))?;
            from_bytes(&bytes, &source)
        }
        (Some(_), Some(_)) => Err(Error::Start("set only one of FARCALL_SECRET and FARCALL_SECRET_FILE".into())),
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other(format!("it holds more than {LARGEST_FILE} bytes")));
    }
    Ok(bytes)
}

/// The same text gives the same secret whichever editor saved it. Bytes that are no text count as they are, but
/// for ASCII white space at their ends. `source` names them in the error.
pub(super) fn from_bytes(bytes: &[u8], source: &str) -> Result<Secret, Error> {
    let secret = match text(bytes) {
        Some(text) => {
            let lines: Vec<&str> = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).collect();
            lines.join("\n").into_bytes()
        }
        None => bytes.trim_ascii().to_vec(),
    };
    if secret.is_empty() {
        return Err(Error::Start(format!("the secret in {source} is blank")));
    }
    Ok(Secret::new(secret))
}

/// UTF-8, or what a byte-order mark says. PowerShell's `>` writes UTF-16.
fn text(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| match rest.as_chunks() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect(),
        _ => None,
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_means(given: &[u8], meant: &[u8]) {
        let secret = from_bytes(given, "a test").unwrap();
        assert_eq!(secret.fingerprint(), Secret::new(meant.to_vec()).fingerprint(), "{given:?}");
    }

    fn refusal(pairs: &[(&str, &str)]) -> String {
        from_variables(&Variables::of(pairs)).unwrap_err().to_string()
    }

    #[test]
    fn a_text_is_the_same_secret_however_it_was_saved() {
        let (clean, windows) = ("s\u{e9}same\nopen", "\u{feff}s\u{e9}same\r\nopen\r\n");
        let little_endian: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big_endian: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let padded = " s\u{e9}same \r\ropen\u{a0}\n\n";
        for saved in [clean.as_bytes(), windows.as_bytes(), &little_endian, &big_endian, padded.as_bytes()] {
            assert_means(saved, clean.as_bytes());
        }
    }

    #[test]
    fn quotes_and_bytes_that_are_no_text_all_count() {
        for secret in [&b"\"quoted\""[..], b"\x80\r\n\x81", b"\xff\xfeodd"] {
            assert_means(secret, secret);
        }
        assert_means(b"\x80\x81\n", b"\x80\x81");
    }

    #[test]
    fn a_secret_that_cannot_be_had_is_an_error_that_names_its_variable() {
        for blank in [" \n", "\u{feff}\r\n"] {
            assert_eq!(refusal(&[("FARCALL_SECRET", blank)]), "the secret in FARCALL_SECRET is blank");
        }
        for (path, cause) in [("/dev/null", "blank"), ("/dev/zero", "more than"), ("/", "directory"), (" ", "No such")]
        {
            let error = refusal(&[("FARCALL_SECRET_FILE", path)]);
            assert!(error.contains("FARCALL_SECRET_FILE") && error.contains(cause), "{error}");
        }
        assert!(refusal(&[("FARCALL_SECRET", "a"), ("FARCALL_SECRET_FILE", "b")]).contains("only one"));
    }
}
