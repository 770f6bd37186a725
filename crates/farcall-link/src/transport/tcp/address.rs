//! Where a worker listens, and what it tells its peers.
//!
//! A published address is `ADVERTISED LOCAL`: the first for other hosts, the second for this one. A
//! host of `*` in the first stands for wherever the dialer reaches the store. A worker never advertises
//! what its hostname resolves to, since that is so often a loopback or a stale address.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::ops::RangeInclusive;

use socket2::{Domain, SockRef, Socket, Type};

use crate::fork::Private;

const STORE_HOST: &str = "*";

// What people call each field of `Network`.
const STORE_SETTING: &str = "the store's host (MASTER_ADDR, or the one in init_method)";
const LISTEN_SETTING: &str = "the option `listen`, or else FARCALL_LISTEN";
const INTERFACE_SETTING: &str = "TP_SOCKET_IFNAME";
const ADVERTISE_SETTING: &str = "the option `advertise`, or else FARCALL_ADVERTISE";

/// The settings that decide a worker's addresses. The default suits a store that is not on the network.
#[derive(Clone, Debug, Default)]
pub struct Network {
    /// The host of the store.
    pub store_host: Option<String>,
    /// `HOST`, `HOST:PORT` or `HOST:FIRST-LAST` to listen on. An empty host leaves it to the rules.
    pub listen: Option<String>,
    /// The name of the interface to listen on, if `listen` names no host.
    pub interface: Option<String>,
    /// `HOST` or `HOST:PORT` at which other hosts reach this worker.
    pub advertise: Option<String>,
}

/// Whether `host` is `localhost` or a loopback address, rather than a name that resolves to one.
pub fn is_loopback_name(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

/// Adds to an error the setting that led to it.
fn blame(setting: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{error}. Check {setting}"))
}

/// Splits `HOST`, `HOST:PORTS`, `[V6]`, `[V6]:PORTS` or a bare `V6`.
fn split(text: &str) -> io::Result<(&str, Option<RangeInclusive<u16>>)> {
    let text = text.trim();
    let (host, ports) = match text.rsplit_once(':') {
        Some((host, ports)) if text.parse::<Ipv6Addr>().is_err() && !text.ends_with(']') => (host, Some(ports)),
        _ => (text, None),
    };
    let range = |ports: &str| {
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let range = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
        range
            .filter(|range| !range.is_empty())
            .ok_or_else(|| invalid(format!("{text:?} has no valid port or range of ports")))
    };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    // The resolver would take a bare number for an IPv4 address.
    if !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') {
        return Err(invalid(format!("{text:?} has no valid host; a port comes after a colon")));
    }
    if host.contains(|letter: char| letter.is_whitespace() || "[]/".contains(letter)) {
        return Err(invalid(format!("{text:?} has no valid host")));
    }
    Ok((host, ports.map(range).transpose()?))
}

/// Splits an address to advertise, which must be one that can be dialed.
fn split_advertised(text: &str) -> io::Result<(&str, Option<u16>)> {
    let (host, ports) = split(text)?;
    let nowhere = host.is_empty() || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
    if nowhere || ports.as_ref().is_some_and(|ports| ports.len() > 1 || *ports.start() == 0) {
        return Err(invalid(format!("the address to advertise must be a HOST or HOST:PORT to dial, not {text:?}")));
    }
    Ok((host, ports.map(|ports| *ports.start())))
}

fn join(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn lookup(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let found = (host, port).to_socket_addrs();
    Ok(found.map_err(|error| io::Error::new(error.kind(), format!("cannot resolve {host:?}: {error}")))?.collect())
}

/// The best address among the interfaces that `wanted` accepts: IPv4 first, and none that needs a scope.
fn interface_address(wanted: impl Fn(&if_addrs::Interface) -> bool) -> io::Result<Option<IpAddr>> {
    let interfaces = if_addrs::get_if_addrs()?.into_iter().filter(|found| wanted(found) && !found.is_link_local());
    Ok(interfaces.map(|found| found.ip()).min_by_key(IpAddr::is_ipv6))
}

fn listen_on(address: SocketAddr) -> io::Result<Private<TcpListener>> {
    let listener = Private::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None).map(Into::into))?;
    let socket = SockRef::from(&listener);
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(listener)
}

impl Network {
    /// Whether the store is on loopback, and no setting asks that other hosts reach this worker. A malformed
    /// setting asks nothing, and is reported when the worker listens.
    pub fn is_loopback_only(&self) -> bool {
        fn host(address: Option<&str>) -> Option<&str> {
            let (host, _ports) = split(address?).ok()?;
            (!host.is_empty()).then_some(host)
        }
        let listens_on_loopback = match host(self.listen.as_deref()) {
            Some(host) => is_loopback_name(host),
            None => self.interface.as_deref().is_none_or(|name| name == "lo"),
        };
        listens_on_loopback
            && host(self.advertise.as_deref()).is_none_or(is_loopback_name)
            && self.store_host.as_deref().is_some_and(is_loopback_name)
    }

    /// The local address of the route to the store, or `None` if the store is on this host.
    fn route(store_host: &str) -> io::Result<Option<IpAddr>> {
        let mut failure = invalid(format!("{store_host:?} resolves to nothing"));
        for store in lookup(store_host, 1)? {
            let any = if store.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
            // Connecting a UDP socket looks up the route and sends nothing.
            match UdpSocket::bind((any, 0)).and_then(|probe| probe.connect(store).and_then(|()| probe.local_addr())) {
                Ok(local) => return Ok(Some(local.ip()).filter(|ip| *ip != store.ip() && !ip.is_loopback())),
                Err(error) => {
                    failure = io::Error::new(error.kind(), format!("no route to the store at {store_host}: {error}"))
                }
            }
        }
        Err(failure)
    }

    /// The address that the settings name, if they do.
    fn named(&self, host: &str) -> io::Result<Option<IpAddr>> {
        if !host.is_empty() {
            return Ok(lookup(host, 0).map_err(blame(LISTEN_SETTING))?.first().map(SocketAddr::ip));
        }
        let Some(name) = &self.interface else { return Ok(None) };
        let found = interface_address(|interface| interface.name == *name)?;
        let missing = || invalid(format!("this host has no interface {name:?} with an address"));
        found.map(Some).ok_or_else(missing).map_err(blame(INTERFACE_SETTING))
    }

    /// The host that others reach when the settings name none, and its address if only that need be bound.
    fn automatic(&self) -> io::Result<(String, Option<IpAddr>)> {
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        let only = |ip: IpAddr| (ip.to_string(), Some(ip));
        Ok(match self.store_host.as_deref() {
            Some(store) if is_loopback_name(store) => only(store.parse().unwrap_or(loopback)),
            Some(store) => {
                Self::route(store).map_err(blame(STORE_SETTING))?.map_or((STORE_HOST.to_owned(), None), only)
            }
            None => (
                interface_address(|found| !found.is_loopback() && found.is_oper_up())?.unwrap_or(loopback).to_string(),
                None,
            ),
        })
    }

    /// Starts listening, and returns the address to publish.
    pub(super) fn bind(&self) -> io::Result<(Private<TcpListener>, String)> {
        let advertise =
            self.advertise.as_deref().map(split_advertised).transpose().map_err(blame(ADVERTISE_SETTING))?;
        let loopback_store = self.store_host.as_deref().is_some_and(is_loopback_name);
        let (host, ports) = split(self.listen.as_deref().unwrap_or("")).map_err(blame(LISTEN_SETTING))?;
        let (host, ip) = match self.named(host)? {
            Some(ip) if ip.is_unspecified() => (self.automatic()?.0, Some(ip)),
            Some(ip) => (ip.to_string(), Some(ip)),
            // Whatever forwards an advertised address may deliver to any of this host's.
            None if advertise.is_some_and(|(host, _)| !(loopback_store && is_loopback_name(host))) => {
                (String::new(), None)
            }
            None => self.automatic()?,
        };
        let on_port = |port| match ip {
            Some(ip) => listen_on((ip, port).into()),
            None => listen_on((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| match error.kind() {
                // Peers that come over IPv6 would reach whoever has the port.
                ErrorKind::AddrInUse => Err(error),
                _ => listen_on((Ipv4Addr::UNSPECIFIED, port).into()),
            }),
        };
        let mut ports = ports.unwrap_or(0..=0);
        let last = ports.next_back().unwrap_or(0);
        let socket = ports.find_map(|port| on_port(port).ok()).map_or_else(|| on_port(last), Ok).map_err(|error| {
            let place = self.listen.as_deref().unwrap_or(&host);
            io::Error::new(error.kind(), format!("cannot listen on {place}: {error}. Check {LISTEN_SETTING}"))
        })?;
        let mut local = socket.local_addr()?;
        if local.ip().is_unspecified() {
            local.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let (host, port) = advertise.unwrap_or((&host, None));
        let advertised = join(host, port.unwrap_or(local.port()));
        Ok((socket, format!("{advertised} {local}")))
    }

    /// The socket addresses that a published address means from here.
    pub(super) fn resolve(&self, published: &str, same_host: bool) -> io::Result<Vec<SocketAddr>> {
        let malformed = || io::Error::new(ErrorKind::InvalidData, format!("{published:?} is no TCP address"));
        let (advertised, local) = published.split_once(' ').ok_or_else(malformed)?;
        let (host, ports) = split(if same_host { local } else { advertised }).map_err(|_| malformed())?;
        let host = if host == STORE_HOST { self.store_host.as_deref().ok_or_else(malformed)? } else { host };
        lookup(host, *ports.ok_or_else(malformed)?.start())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network([store_host, listen, interface, advertise]: [&str; 4]) -> Network {
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        Network {
            store_host: given(store_host),
            listen: given(listen),
            interface: given(interface),
            advertise: given(advertise),
        }
    }

    #[test]
    fn any_setting_beyond_loopback_opens_the_worker_to_other_hosts() {
        for (settings, is_loopback_only) in [
            (["localhost", "", "", ""], true),
            (["::1", ":7000-7007", "lo", "[::1]:9"], true),
            (["localhost", "127.0.0.1", "eth0", ""], true),
            (["localhost", "7000", "", ""], true),
            (["localhost", ":7000", "eth0", ""], false),
            (["localhost", "[::]:7000", "", ""], false),
            (["localhost", "", "", "gate.example"], false),
            (["node", "", "", ""], false),
            (["", "", "", ""], false),
        ] {
            assert_eq!(network(settings).is_loopback_only(), is_loopback_only, "{settings:?}");
        }
    }

    #[test]
    fn an_error_names_the_setting_to_change() {
        for (settings, name) in [
            (["localhost", "7000", "", ""], "FARCALL_LISTEN"),
            (["localhost", "192.0.2.1", "", ""], "FARCALL_LISTEN"),
            (["localhost", "", "eth0,eth1", ""], "TP_SOCKET_IFNAME"),
            (["localhost", "", "", "0.0.0.0"], "FARCALL_ADVERTISE"),
            (["no\0host", "", "", ""], "MASTER_ADDR"),
        ] {
            let error = network(settings).bind().err().unwrap();
            assert!(error.to_string().contains(name), "{error}");
        }
    }

    #[test]
    fn ports_may_have_spaces_around_them() {
        assert_eq!(split("node: 7000 - 7007").unwrap(), ("node", Some(7000..=7007)));
    }
}
