use farcall_proto::WorkerId;
use farcall_proto::card::{Card, Definitions, Offer};

/// The card of a worker named after its rank, with a usual worker's transports and channel.
pub fn card(id: WorkerId, size: Option<u32>) -> Card {
    let offer = |name: &str, priority| Offer { name: name.into(), priority };
    Card {
        id,
        name: format!("w{}", id.rank),
        size,
        hostname: "node".into(),
        host: "0123456789abcdef0123456789abcdef".into(),
        token: [id.rank as u8; 16],
        transports: vec![offer("shm", 200), offer("tcp", 100)],
        addresses: vec![format!("farcall-{:016x}", id.incarnation), "127.0.0.1:40000".into()],
        channels: vec![offer("basic", 0)],
        devices: Vec::new(),
        device_maps: Default::default(),
        definitions: Definitions::of(&["main".into()]),
        is_python: true,
        drops_abandoned_calls: false,
    }
}
