//! What a launcher such as torchrun tells a worker: its rank, the size of its group, and where the store is.

use std::net::Ipv6Addr;

use farcall_proto::limits::RANKS;

use super::Variables;
use crate::Error;

fn required<T>(name: &str, value: Option<T>) -> Result<T, Error> {
    value.ok_or_else(|| Error::Start(format!("environment variable {name} expected, but not set")))
}

impl Variables {
    /// `RANK`, which must be set, and `WORLD_SIZE`.
    pub fn rank_and_world_size(&self) -> Result<(u32, Option<u32>), Error> {
        let size = self.world_size()?;
        let rank = self.rank()?;
        match size {
            Some(size) if rank >= size => {
                Err(Error::Start(format!("RANK must be below WORLD_SIZE, which is {size}, and not {rank}")))
            }
            _ => Ok((rank, size)),
        }
    }

    /// `RANK`, which must be set.
    pub fn rank(&self) -> Result<u32, Error> {
        required("RANK", self.whole_number("RANK", 0, RANKS - 1)?)
    }

    fn world_size(&self) -> Result<Option<u32>, Error> {
        self.whole_number("WORLD_SIZE", 1, RANKS)
    }

    /// `MASTER_ADDR` and `MASTER_PORT`, which must be set.
    pub fn store_address(&self) -> Result<(String, u16), Error> {
        let expected = "a host's name or an IP address, with no scheme and no port";
        let host = required("MASTER_ADDR", self.parsed("MASTER_ADDR", expected, parse_host)?)?;
        Ok((host, required("MASTER_PORT", self.store_port()?)?))
    }

    fn store_port(&self) -> Result<Option<u16>, Error> {
        let port = self.whole_number("MASTER_PORT", 1, u16::MAX.into())?;
        Ok(port.map(|port| port as u16))
    }

    /// Whether the launcher hosts the store at `port`, so that rank 0 need not. torchrun's store is on rank 0's
    /// host and on every address there, so the port alone tells.
    pub fn launcher_hosts_store(&self, port: u16) -> bool {
        // torch takes no other spelling, and a process group in the same program must come to the same answer.
        let has_store = self.raw("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True");
        has_store && self.store_port() == Ok(Some(port))
    }
}

/// A host's name or address in the form that a resolver takes, or `None` if `text` can be neither.
pub fn parse_host(text: &str) -> Option<String> {
    let text = text.trim();
    let host = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let without_zone = host.split_once('%').map_or(host, |(address, _zone)| address);
    let is_name = !host.is_empty() && host.chars().all(|letter| letter.is_alphanumeric() || ".-_".contains(letter));
    (is_name || without_zone.parse::<Ipv6Addr>().is_ok()).then(|| host.to_owned())
}

/// Fails unless a group of `size` workers, or a dynamic one, can have this rank.
pub fn check_rank(rank: i64, size: Option<i64>) -> Result<(), Error> {
    let ranks = size.unwrap_or(RANKS.into());
    let cause = if !(1..=RANKS.into()).contains(&ranks) {
        format!("world_size must be from 1 to {RANKS}, not {ranks}")
    } else if !(0..ranks).contains(&rank) {
        let bound = if size.is_some() { "world_size, which is " } else { "" };
        format!("it must be at least 0 and below {bound}{ranks}")
    } else {
        return Ok(());
    };
    Err(Error::Start(format!("rank {rank} is not valid: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(host: &str, port: &str) -> Result<(String, u16), String> {
        let variables = Variables::of(&[("MASTER_ADDR", host), ("MASTER_PORT", port)]);
        variables.store_address().map_err(|error| error.to_string())
    }

    fn place(rank: &str, size: &str) -> Result<(u32, Option<u32>), String> {
        let variables = Variables::of(&[("RANK", rank), ("WORLD_SIZE", size)]);
        variables.rank_and_world_size().map_err(|error| error.to_string())
    }

    #[test]
    fn a_host_may_have_brackets_quotes_and_white_space() {
        for typed in ["::1", "[::1]", " [::1]\r", "\"[::1]\""] {
            assert_eq!(address(typed, " 29500\r"), Ok(("::1".into(), 29500)), "{typed:?}");
        }
        for host in ["train-0.train", "Node_1.", "10.0.0.1", "127.1", "0", "fe80::1%eth0", "::ffff:10.0.0.1"] {
            assert_eq!(address(host, "1"), Ok((host.into(), 1)));
        }
    }

    #[test]
    fn what_cannot_be_the_address_of_a_store_is_named() {
        for host in ["node:29500", "[::1]:29500", "tcp://node", "node[01-04]", "a,b", "a b", "$HOST", "[::1", "[]"] {
            let error = address(host, "1").unwrap_err();
            assert!(error.starts_with("MASTER_ADDR must be") && error.contains(host), "{error}");
        }
        for port in ["0", "65536", "tcp://10.0.0.1:80"] {
            assert!(address("node", port).unwrap_err().starts_with("MASTER_PORT must be"), "{port}");
        }
        assert!(address(" ", "1").unwrap_err().contains("MASTER_ADDR expected"));
        assert!(address("node", "").unwrap_err().contains("MASTER_PORT expected"));
    }

    #[test]
    fn a_rank_is_needed_and_a_world_size_is_not() {
        assert_eq!(place("1 ", "'2'"), Ok((1, Some(2))));
        assert_eq!(place("65535", ""), Ok((65535, None)));
        assert!(place("", "2").unwrap_err().contains("RANK expected"));
        assert!(place("-1", "2").unwrap_err().starts_with("RANK must be a whole number"));
        assert!(place("2", "2").unwrap_err().starts_with("RANK must be below WORLD_SIZE"));
        assert!(place("0", "0").unwrap_err().starts_with("WORLD_SIZE must be"));
    }

    #[test]
    fn the_launcher_hosts_only_the_store_at_its_own_port() {
        let hosts = |flag, port| {
            Variables::of(&[("TORCHELASTIC_USE_AGENT_STORE", flag), ("MASTER_PORT", "29500 ")])
                .launcher_hosts_store(port)
        };
        assert_eq!([hosts("True", 29500), hosts("True", 29501), hosts("False", 29500)], [true, false, false]);
    }

    #[test]
    fn a_rank_lies_within_its_group() {
        for (rank, size) in [(0, Some(1)), (65535, Some(65536)), (65535, None)] {
            assert_eq!(check_rank(rank, size), Ok(()));
        }
        for (rank, size, cause) in [
            (2, Some(2), "below world_size, which is 2"),
            (-2, Some(2), "at least 0"),
            (65536, None, "below 65536"),
            (0, Some(-2), "world_size must be"),
            (0, Some(1 << 40), "world_size must be"),
        ] {
            let error = check_rank(rank, size).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
