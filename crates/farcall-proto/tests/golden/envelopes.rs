//! One envelope of each kind, with every field set.

use farcall_proto::actors::{self, ActorId, Charter, Handover, InstanceId};
use farcall_proto::backward::{Edge, MessageId, PassId};
use farcall_proto::contexts::{self, ContextId};
use farcall_proto::credit::{Credit, WindowId};
use farcall_proto::envelope::{Contents, Control, Envelope, Fault, FaultKind, Format, Op, Routed};
use farcall_proto::gather::{self, Ask, Body, Entry};
use farcall_proto::pairing::{self, Course, Letter, Refusal};
use farcall_proto::refs::{self, RefId, RefKey};
use farcall_proto::roster::Listing;
use farcall_proto::share::{self, Location, Manifest, Offer, Pieces, Supply};
use farcall_proto::shutdown;
use farcall_proto::stream::Grant;
use farcall_proto::tensor::{DataType, Descriptor, Device};
use smallvec::smallvec;

use crate::{WORKER, common};

const PASS: PassId = PassId { leader: WORKER, serial: 7 };
const MESSAGE: MessageId = MessageId { time: 8, sender: WORKER };
const ID: RefId = RefId { creator: WORKER, serial: 9 };
const LOCATION: Location = Location { pid: 1, descriptor: 2, file: (3, 4), stamp: 5 };
const KEY: RefKey = RefKey { owner: WORKER, id: ID };
const ACTOR: ActorId = ActorId { creator: WORKER, serial: 10 };
const INSTANCE: InstanceId = InstanceId { actor: ACTOR, generation: 2 };

fn charter() -> Charter {
    Charter {
        instance: INSTANCE,
        name: Some("a".into()),
        class: "C".into(),
        concurrency: 3,
        restarts: 4,
        own_thread: true,
    }
}

fn actor_notes() -> [actors::Note; 12] {
    use actors::Note::*;
    [
        Claim(INSTANCE, "a".into()),
        Verdict(INSTANCE, Ok(())),
        Placed(INSTANCE, Err(WORKER)),
        Announce(INSTANCE, Some("a".into())),
        Withdraw(INSTANCE),
        Ask(INSTANCE, Some(3)),
        Await(ACTOR),
        Dismiss(ACTOR),
        Over(ACTOR),
        Stop(INSTANCE),
        Stopped(INSTANCE),
        Superseded(INSTANCE),
    ]
}

fn contents() -> Contents {
    let (source, target) = (Device::CPU, Device { kind: "cuda".into(), index: 1 });
    let dtype = DataType { code: 2, bits: 32, lanes: 1 };
    Contents {
        format: Format::Packed,
        buffers: 2,
        routed: vec![Routed {
            block: 1,
            channel: "staged".into(),
            source,
            target,
            size: 24,
            transfer: Some(5),
            loan: Some(6),
        }],
        tensors: vec![Descriptor {
            dtype,
            shape: smallvec![2, 3],
            strides: smallvec![3, 1],
            block: 1,
            offset: 4,
            requires_grad: true,
        }],
        refs: vec![(KEY, true)],
        context: Some((ContextId { number: 6, creator: WORKER }, true)),
    }
}

fn pairings() -> [pairing::Note; 6] {
    let target = Device { kind: "cuda".into(), index: 1 };
    let course = Course { channel: "direct".into(), source: Device::CPU, target };
    let letter = Letter { course: course.clone(), bytes: vec![1, 2], loan: Some(3) };
    [
        pairing::Note::Greet(letter.clone()),
        pairing::Note::Answer(course.clone(), Ok(())),
        pairing::Note::Answer(course.clone(), Err(Refusal::ForNow)),
        pairing::Note::Answer(course, Err(Refusal::Final)),
        pairing::Note::Tell(letter),
        pairing::Note::Settle { loan: 3, consumed: true },
    ]
}

fn sharings() -> Vec<share::Note> {
    let (pieces, source) = (|| Pieces::from(vec![0..1, 3..5]), share::Source { worker: WORKER, copy: 2 });
    vec![
        share::Note::Locate { read: 1, id: ID, avoid: WORKER },
        share::Note::Keeper { read: 1, keeper: WORKER },
        share::Note::Fill { read: 1, key: KEY, size: 2, pieces: pieces() },
        share::Note::Filled { read: 1, location: Some(LOCATION) },
        share::Note::Order { id: ID, copy: 2, order: 3, pieces: pieces() },
        share::Note::Reorder { id: ID, order: 3 },
        share::Note::Route { id: ID, order: 3, source },
        share::Note::Done { id: ID, order: 3 },
        share::Note::Dropped { id: ID, copy: 2 },
        share::Note::Forget(ID),
        share::Note::Ask { key: KEY, copy: 2, pieces: pieces() },
        share::Note::Lacking(KEY),
        share::Note::Busy,
        share::Note::Finished,
    ]
}

pub fn offers() -> [Offer; 3] {
    let (lengths, tensors) = (vec![5, 70, 64], contents().tensors);
    let manifest = Manifest { format: Format::Packed, lengths, buffers: 1, tensors, is_divisible: true };
    let offer = |supply| Offer { manifest: manifest.clone(), pieces: Pieces::all(1), supply };
    [Supply::Attached, Supply::Mapped(LOCATION), Supply::Kept(WORKER)].map(offer)
}

fn controls() -> Vec<Control> {
    let references = [
        refs::Note::Add(ID, WORKER),
        refs::Note::Confirm(ID, true),
        refs::Note::Landed(KEY),
        refs::Note::Release { id: ID, weight: 1, homing: 2 },
        refs::Note::Sweep(WORKER),
        refs::Note::Swept(WORKER),
        refs::Note::Drain(WORKER),
        refs::Note::Drained(WORKER),
        refs::Note::Doubt(WORKER),
        refs::Note::Cleared(WORKER),
    ];
    let entries =
        [Ask::Nothing, Ask::Entry, Ask::Release].map(|ask| Body::Enter(Entry { ask, view: 3, gift: Some(4) }));
    let answers =
        [Body::Release { agreed: true, members: vec![(WORKER, Some(4))] }, Body::Past { next: 3, finished: true }];
    let gathers = entries.into_iter().chain(answers).map(|body| gather::Note { key: 1, round: 2, body });
    let listing = Listing { group: 5, members: vec![(common::card(WORKER, Some(4)), true)], late: false };
    let mut controls = vec![
        Control::Grant(WindowId(2), Credit::cost(100)),
        Control::Cancel(1),
        Control::Expire(1),
        Control::Members(vec![(common::card(WORKER, None), true)]),
        Control::Pull(1, Grant { items: 2, bytes: 3 }),
        Control::Grant(WindowId::of_actor(ID), Credit::cost(100)),
        Control::Abort(PASS, "why".into()),
        Control::Missing(vec![1, 2]),
        Control::Roster(Ok(listing)),
        Control::Roster(Err("why".into())),
        Control::Goodbye { settled: true, finished: false, answered: true },
    ];
    controls.extend(references.map(Control::Refs));
    controls.extend([contexts::Note::Reached(6), contexts::Note::Release(6)].map(Control::Contexts));
    controls
        .extend([shutdown::Note::Entered, shutdown::Note::Probe(1), shutdown::Note::Idle(1, 2)].map(Control::Shutdown));
    controls.extend(gathers.map(Control::Gather));
    controls.extend(pairings().map(|note| Control::Pairing(note.into())));
    controls.extend(sharings().into_iter().map(|note| Control::Share(note.into())));
    controls.extend(actor_notes().map(|note| Control::Actors(note.into())));
    controls
}

pub fn all() -> Vec<Envelope> {
    let marks = vec![(Edge { message: MESSAGE, slot: 2 }, WORKER)];
    let (discover, backward) = (Op::Discover(PASS, marks.clone()), Op::Backward(PASS, marks));
    let ops = [
        Op::Call,
        Op::Service,
        Op::Create,
        Op::Fetch,
        Op::CallOn,
        Op::CreateOn,
        discover,
        backward,
        Op::Progress(PASS),
        Op::Stream,
        Op::StreamOn,
        Op::Construct(charter().into()),
        Op::CallActor,
        Op::CreateByActor,
        Op::StreamActor,
        Op::Evict(WORKER),
    ];
    let request = |op| Envelope::Request {
        call: 1,
        lane: 2,
        timeout: 3,
        op,
        function: "f".into(),
        contents: Contents::default(),
    };
    let faults = [
        FaultKind::Handler,
        FaultKind::UnknownFunction,
        FaultKind::Arguments,
        FaultKind::Agent,
        FaultKind::Lost(WORKER),
        FaultKind::Memory,
        FaultKind::Timeout,
        FaultKind::Panic,
        FaultKind::Refused(WORKER),
    ];
    let failure =
        |kind| Envelope::Reply { call: 1, fault: Some(Fault::new(kind, "why")), contents: Contents::default() };
    let mut envelopes = vec![
        Envelope::Reply { call: 1, fault: None, contents: contents() },
        Envelope::Gradients(PASS, MESSAGE, contents()),
        Envelope::Chunk(5),
        Envelope::Item(1, contents()),
        Envelope::Handover(Handover { charter: charter(), lookup: Some(1) }.into(), contents()),
        Envelope::Piece(KEY, 6),
        Envelope::Reply {
            call: 1,
            fault: None,
            contents: Contents { format: Format::Snapshot, ..Contents::default() },
        },
    ];
    envelopes.extend(ops.map(request));
    envelopes.extend(faults.map(failure));
    let coded = Fault { given_code: Some("code".into()), ..Fault::new(FaultKind::Handler, "why") };
    envelopes.push(Envelope::Reply { call: 1, fault: Some(coded), contents: Contents::default() });
    envelopes.extend(controls().into_iter().map(Envelope::Control));
    envelopes
}
