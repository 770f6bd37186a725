//! Environment variables, as people type them.
//!
//! White space and one pair of quotes around a value do not count, since files of variables leave both in: a
//! carriage return from Windows, and the quotes that Docker does not take off. A blank variable is unset.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Error;

/// The shortest timeout. The housekeeper divides it.
const SHORTEST: Duration = Duration::from_millis(1);
/// What a longer timeout is cut to, so that adding it to an instant cannot overflow.
const LONGEST: Duration = Duration::from_secs(1_000_000_000);

const SECONDS_IN: &[(&[&str], f64)] =
    &[(&["", "s", "sec"], 1.0), (&["ms"], 1e-3), (&["m", "min"], 60.0), (&["h"], 3600.0)];
const BYTES_IN: &[(&[&str], f64)] = &[
    (&["", "b"], 1.0),
    (&["k", "kb"], 1e3),
    (&["m", "mb"], 1e6),
    (&["g", "gb"], 1e9),
    (&["t", "tb"], 1e12),
    (&["ki", "kib"], (1u64 << 10) as f64),
    (&["mi", "mib"], (1u64 << 20) as f64),
    (&["gi", "gib"], (1u64 << 30) as f64),
    (&["ti", "tib"], (1u64 << 40) as f64),
];

/// Where variables are looked up. Tests bring their own, since a process has only one environment.
pub struct Variables(Box<Lookup>);

type Lookup = dyn Fn(&str) -> Option<OsString>;

impl Variables {
    /// Those of this process.
    pub fn of_process() -> Self {
        Self(Box::new(|name| env::var_os(name)))
    }

    #[cfg(test)]
    pub(super) fn of(pairs: &[(&str, &str)]) -> Self {
        let values: std::collections::BTreeMap<String, OsString> =
            pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Self(Box::new(move |name| values.get(name).cloned()))
    }

    /// The value exactly as it is, unless it is empty.
    pub(super) fn raw(&self, name: &str) -> Option<OsString> {
        (self.0)(name).filter(|value| !value.is_empty())
    }

    pub(super) fn text(&self, name: &str) -> Result<Option<String>, Error> {
        let Some(value) = self.raw(name) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| Error::Start(format!("{name} must be UTF-8, not {value:?}")))?;
        Ok(unless_blank(text))
    }

    /// A blank path stays set: a worker that was meant to have a secret or TLS must not start without.
    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        let value = self.raw(name)?;
        match value.to_str() {
            // The name of a file may well end in a space.
            Some(text) if !Path::new(text).exists() => Some(unwrapped(text).into()),
            _ => Some(value.into()),
        }
    }

    /// `expected` completes the sentence "NAME must be ...".
    pub(super) fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        match parse(&text) {
            Some(value) => Ok(Some(value)),
            None => Err(Error::Start(format!("{name} must be {expected}, not {text:?}"))),
        }
    }

    pub(super) fn whole_number(&self, name: &str, least: u32, most: u32) -> Result<Option<u32>, Error> {
        self.parsed(name, &format!("a whole number from {least} to {most}"), |text| {
            let number = text.replace('_', "").parse().ok()?;
            (least..=most).contains(&number).then_some(number)
        })
    }

    pub(super) fn timeout(&self, name: &str) -> Result<Option<Duration>, Error> {
        let expected = "a positive number of seconds, or a time of at least 1 ms such as 500ms, 30s, 5min or 1h";
        self.parsed(name, expected, |text| timeout_of(quantity(text, SECONDS_IN)?))
    }

    pub(super) fn bytes(&self, name: &str) -> Result<Option<u64>, Error> {
        self.parsed(name, "a positive number of bytes, or a size such as 500MB or 4GiB", |text| {
            let bytes = quantity(text, BYTES_IN)?;
            (bytes > 0.0).then_some(bytes.ceil() as u64)
        })
    }

    /// As [`bytes`](Self::bytes), where zero makes sense too.
    pub(super) fn bytes_or_zero(&self, name: &str) -> Result<Option<u64>, Error> {
        self.parsed(name, "0, a number of bytes, or a size such as 500MB or 4GiB", |text| {
            let bytes = quantity(text, BYTES_IN)?;
            (bytes >= 0.0).then_some(bytes.ceil() as u64)
        })
    }
}

fn unwrapped(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, str::trim)
}

/// `text` without the white space and quotes around it, if anything is left.
pub(super) fn unless_blank(text: &str) -> Option<String> {
    let text = unwrapped(text);
    (!text.is_empty()).then(|| text.to_owned())
}

/// A number, times the unit that follows it.
fn quantity(text: &str, units: &[(&[&str], f64)]) -> Option<f64> {
    let text = text.replace('_', "").to_ascii_lowercase();
    for (spellings, factor) in units {
        let mut numbers = spellings.iter().filter_map(|unit| text.strip_suffix(unit));
        if let Some(number) = numbers.find_map(|number| number.trim_end().parse::<f64>().ok()) {
            return Some(number * factor);
        }
    }
    None
}

/// `None` unless `seconds` is at least [`SHORTEST`].
pub(super) fn timeout_of(seconds: f64) -> Option<Duration> {
    let is_valid = seconds >= SHORTEST.as_secs_f64();
    is_valid.then(|| Duration::from_secs_f64(seconds.min(LONGEST.as_secs_f64())))
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    fn with(value: &str) -> Variables {
        Variables::of(&[("NAME", value)])
    }

    #[track_caller]
    fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, value: &str) {
        let error = outcome.unwrap_err().to_string();
        assert!(error.starts_with("NAME must be") && error.contains(value), "{error}");
    }

    #[test]
    fn white_space_and_quotes_around_a_value_do_not_count() {
        for value in ["eth0", " eth0\r", "\"eth0\"", "'eth0'\n", "\" eth0 \"", "eth0\u{a0}"] {
            assert_eq!(with(value).text("NAME"), Ok(Some("eth0".into())), "{value:?}");
            assert_eq!(with(value).path("NAME"), Some("eth0".into()), "{value:?}");
        }
    }

    #[test]
    fn a_blank_variable_is_unset_unless_it_is_a_path() {
        for value in [" ", "\r", "\"\"", "''"] {
            assert_eq!(with(value).text("NAME"), Ok(None), "{value:?}");
            assert_eq!(with(value).timeout("NAME"), Ok(None), "{value:?}");
            assert_eq!(with(value).path("NAME"), Some(PathBuf::new()), "{value:?}");
        }
        assert_eq!(with("").path("NAME"), None);
    }

    #[test]
    fn only_a_path_may_be_other_than_utf8() {
        let latin1 = || OsString::from_vec(b"caf\xe9".to_vec());
        let variables = Variables(Box::new(move |_| Some(latin1())));
        assert_eq!(variables.path("NAME"), Some(latin1().into()));
        assert_refused(variables.text("NAME"), "caf");
    }

    #[test]
    fn a_whole_number_lies_in_its_range() {
        for value in ["29500", "+29500", "029500", "29_500"] {
            assert_eq!(with(value).whole_number("NAME", 1, 65535), Ok(Some(29500)), "{value:?}");
        }
        for value in ["0", "-1", "65536", "1.5", "29,500", "one", "$PORT", "99999999999999999999"] {
            assert_refused(with(value).whole_number("NAME", 1, 65535), value);
        }
    }

    #[test]
    fn a_timeout_is_in_seconds_unless_it_has_a_unit() {
        for value in ["90", "90.0", "9e1", "90s", "90 S", "90sec", "90_000ms", "1.5m", "1.5 min", "0.025h"] {
            assert_eq!(with(value).timeout("NAME"), Ok(Some(Duration::from_secs(90))), "{value:?}");
        }
        for (value, timeout) in [("0.001", SHORTEST), ("1ms", SHORTEST), ("1e17", LONGEST), ("inf", LONGEST)] {
            assert_eq!(with(value).timeout("NAME"), Ok(Some(timeout)), "{value:?}");
        }
        for value in ["0", "-1", "0.5ms", "nan", "1,5", "s", "5 parsecs", "00:30", "1m30s"] {
            assert_refused(with(value).timeout("NAME"), value);
        }
    }

    #[test]
    fn a_size_is_in_bytes_unless_it_has_a_unit() {
        for value in ["4294967296", "4GiB", "4Gi", "4 gib", "4096MiB", "4_294_967_296"] {
            assert_eq!(with(value).bytes("NAME"), Ok(Some(4 << 30)), "{value:?}");
        }
        for value in ["4e9", "4G", "4 GB", "4000M", "4000000000B"] {
            assert_eq!(with(value).bytes("NAME"), Ok(Some(4_000_000_000)), "{value:?}");
        }
        assert_eq!(with("0.5").bytes("NAME"), Ok(Some(1)));
        for value in ["0", "-1", "nan", "GiB", "4,096", "50%"] {
            assert_refused(with(value).bytes("NAME"), value);
        }
    }

    #[test]
    fn a_size_that_can_turn_something_off_may_be_zero() {
        for (value, bytes) in [("0", 0), ("0MiB", 0), ("2KiB", 2048)] {
            assert_eq!(with(value).bytes_or_zero("NAME"), Ok(Some(bytes)), "{value:?}");
        }
        for value in ["-1", "nan", "off"] {
            assert_refused(with(value).bytes_or_zero("NAME"), value);
        }
    }
}
