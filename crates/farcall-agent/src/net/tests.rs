//! Networks alone, over TCP on loopback. Above them is only a recorder, and no time passes unless a test ticks.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use farcall_link::Poller;
use farcall_link::fork::Private;
use farcall_link::transport::relay;
use farcall_link::transport::tcp::Tcp;
use farcall_proto::card::Card;
use farcall_proto::envelope::{Control, Envelope};
use farcall_proto::handshake::{Extra, Refusal, Secret, Standing};
use farcall_proto::limits::WIDTH;
use farcall_proto::roster::Listing;
use farcall_proto::session::Bookmark;
use farcall_proto::stripe::{Header, Side};
use parking_lot::Mutex;

use super::widening::{MOST_EXTRAS, Origin};
use super::{Delivery, DialError, Ending, Network, Peer, Upcalls, Urgency};
use crate::scheduler::{Scheduler, Threads};
use crate::status::{Stacks, Status};
use crate::testing::{self, HANG, until};
use crate::{Config, Departure};

#[derive(Default)]
struct Recorder {
    network: OnceLock<Weak<Network>>,
    /// Each message that a test sends is a cancellation, for the sake of its number.
    numbers: Mutex<Vec<u64>>,
    departures: Mutex<Vec<Arc<Departure>>>,
}

impl Upcalls for Recorder {
    fn deliver(&self, _: &Arc<Peer>, delivery: Delivery) -> Result<(), Ending> {
        match delivery.envelope {
            Envelope::Control(Control::Cancel(number)) => self.numbers.lock().push(number),
            _ => return Err(Ending::goodbye(true)),
        }
        Ok(())
    }

    fn drained(&self, _: &Peer) {}

    fn tried(&self, _: &Peer, _: bool) {}

    fn lost(&self, _: &Peer, departure: Arc<Departure>, _: bool) {
        self.departures.lock().push(departure);
    }

    fn met(&self, _: &Card) {}

    fn standing(&self) -> Standing {
        Standing::Joining(None)
    }

    fn admit(&self, card: &Card, _: Option<Standing>) -> Result<(Arc<Peer>, Option<Listing>), Refusal> {
        let network = self.network.get().and_then(Weak::upgrade).ok_or(Refusal::OtherGroup)?;
        Ok((network.add_member(card), None))
    }

    fn has_joined(&self) -> bool {
        true
    }

    fn status(&self) -> Status {
        unreachable!("no test asks")
    }

    fn stacks(&self) -> Stacks {
        unreachable!("no test asks")
    }
}

struct Worker {
    network: Arc<Network>,
    recorder: Arc<Recorder>,
}

impl Worker {
    fn new(rank: u32) -> Self {
        Self::with(testing::config(rank))
    }

    fn with(config: Config) -> Self {
        let listeners = vec![(Tcp::NAME.to_owned(), config.transports.get(Tcp::NAME).unwrap().listen().unwrap())];
        let (local, recorder) = (testing::local(config, &listeners), Arc::new(Recorder::default()));
        let scheduler = Scheduler::new(&local, Poller::new().unwrap(), Threads::default());
        let network = Network::new(&local, &scheduler, Arc::<Recorder>::downgrade(&recorder), None);
        recorder.network.get_or_init(|| Arc::downgrade(&network));
        network.start(listeners).unwrap();
        Self { network, recorder }
    }

    fn card(&self) -> &Card {
        &self.network.local.card
    }

    fn peer(&self, other: &Self) -> Arc<Peer> {
        self.network.add_member(other.card())
    }

    fn send(&self, to: &Self, number: u64) {
        self.network.tell(&self.peer(to), Control::Cancel(number), Urgency::Now);
    }

    fn await_numbers(&self, count: u64) {
        until(|| self.recorder.numbers.lock().len() as u64 >= count);
        assert!(self.recorder.numbers.lock().iter().copied().eq(0..count));
    }

    fn await_departure(&self) -> Arc<Departure> {
        until(|| !self.recorder.departures.lock().is_empty());
        self.recorder.departures.lock()[0].clone()
    }

    /// Closes the socket of the link to `other` behind the network's back.
    fn cut(&self, other: &Self) {
        let link = self.peer(other).contact.lock().link.clone();
        if let Some(link) = link {
            link.stream.close();
        }
    }

    /// Ends as a killed process does.
    fn die(&self) {
        self.network.local.stop();
        self.network.stop();
        self.network.lose_all();
        self.network.scheduler.stop();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.die();
    }
}

#[test]
fn two_that_dial_each_other_at_once_get_every_message_in_order() {
    for _ in 0..20 {
        let (a, b) = (Worker::new(0), Worker::new(1));
        thread::scope(|scope| {
            for (from, to) in [(&a, &b), (&b, &a)] {
                scope.spawn(move || (0..100).for_each(|number| from.send(to, number)));
            }
        });
        a.await_numbers(100);
        b.await_numbers(100);
    }
}

#[test]
fn links_that_are_cut_at_either_end_lose_and_repeat_nothing() {
    let (a, b) = (Worker::new(0), Worker::new(1));
    thread::scope(|scope| {
        for (from, to) in [(&a, &b), (&b, &a)] {
            scope.spawn(move || {
                for number in 0..5000 {
                    from.send(to, number);
                    if number % 100 == 50 {
                        until(|| from.peer(to).is_linked());
                        from.cut(to);
                    }
                }
            });
        }
    });
    a.await_numbers(5000);
    b.await_numbers(5000);
    assert!(a.recorder.departures.lock().is_empty() && b.recorder.departures.lock().is_empty());
}

#[test]
fn a_death_shows_with_no_time_passing_whichever_end_dialed() {
    for victim_dialed in [false, true] {
        let (survivor, victim) = (Worker::new(0), Worker::new(1));
        let (dialer, acceptor) = if victim_dialed { (&victim, &survivor) } else { (&survivor, &victim) };
        dialer.send(acceptor, 0);
        acceptor.await_numbers(1);
        victim.die();
        let departure = survivor.await_departure();
        assert_eq!((departure.id, departure.orderly), (victim.card().id, false));
    }
}

#[test]
fn a_worker_that_has_been_declared_lost_cannot_resume() {
    let (a, b) = (Worker::new(0), Worker::new(1));
    a.send(&b, 0);
    b.await_numbers(1);
    b.network.lose(&b.peer(&a), Ending::failure("on purpose".into()));
    assert!(a.await_departure().cause.contains("w1 has declared w0 lost"));
}

#[test]
fn a_goodbye_ends_the_session_in_good_order_after_what_came_before() {
    let (a, b) = (Worker::new(0), Worker::new(1));
    a.network.link_to(b.card(), HANG).unwrap();
    a.send(&b, 0);
    a.network.local.begin_leaving();
    a.network.say_goodbye(|_| Control::Goodbye { settled: true, finished: false, answered: false });
    assert!(b.await_departure().orderly);
    b.await_numbers(1);
}

#[test]
fn a_dialer_with_another_secret_is_refused() {
    let mut config = testing::config(0);
    config.settings.secret = Secret::new(b"another".to_vec());
    let (stranger, member) = (Worker::with(config), Worker::new(1));
    let outcome = stranger.network.link_to(member.card(), HANG);
    assert!(matches!(outcome, Err(DialError::Refused(Refusal::Unproven))));
    assert!(member.network.live_members().is_empty());
}

#[test]
fn a_roll_call_names_those_that_have_gone() {
    let (newcomer, member, left, stayed) = (Worker::new(0), Worker::new(1), Worker::new(2), Worker::new(3));
    member.peer(&stayed);
    member.network.lose(&member.peer(&left), Ending::goodbye(true));
    let ids = vec![newcomer.card().id, left.card().id, stayed.card().id];
    assert_eq!(newcomer.network.call_roll(member.card(), ids, HANG).unwrap(), [(left.card().id, true)]);
}

/// Gives `acceptor` a long link from `dialer`, begun by offer 1, and gives the dialer's end for the test to write to.
fn long_link(dialer: &Worker, acceptor: &Worker) -> Private<UnixStream> {
    let (peer, (stream, far_end)) = (acceptor.peer(dialer), relay::pair().unwrap());
    let offer = Bookmark { serial: 1, read: 0, patience: HANG };
    let reader = peer.reader.lock();
    let (id, _) = peer.outbox.session().accept(&offer, 0, true).unwrap().unwrap();
    let origin = Origin { side: Side::Acceptor, offer: offer.serial };
    acceptor.network.begin_link(&peer, reader, id, stream, Tcp::NAME, Some(origin));
    far_end
}

/// Whether `acceptor` takes an extra connection from `dialer`, or else its refusal.
fn offer_extra(dialer: &Worker, acceptor: &Worker, extra: Extra) -> Result<(), Refusal> {
    match dialer.network.open_extra(acceptor.card(), extra) {
        Ok(_) => Ok(()),
        Err(DialError::Refused(refusal)) => Err(refusal),
        Err(error) => panic!("{error:?}"),
    }
}

#[test]
fn an_extra_connection_must_be_proven_and_be_the_next_of_a_long_link() {
    let mut config = testing::config(3);
    config.settings.secret = Secret::new(b"another".to_vec());
    let (far, near, acceptor, stranger) = (Worker::new(0), Worker::new(1), Worker::new(2), Worker::with(config));
    let next = Extra { dialer: far.card().id, offer: 1, number: 1 };
    let is_stray = |extra| matches!(offer_extra(&far, &acceptor, extra), Err(Refusal::Invalid(_)));
    assert!(is_stray(next));

    let _link = long_link(&far, &acceptor);
    near.network.link_to(acceptor.card(), HANG).unwrap();
    assert!(is_stray(Extra { dialer: near.card().id, ..next }));
    assert!(is_stray(Extra { offer: 2, ..next }));
    assert!([0, 2, u8::MAX].into_iter().all(|number| is_stray(Extra { number, ..next })));
    assert_eq!(offer_extra(&stranger, &acceptor, next), Err(Refusal::Unproven));
    assert_eq!(offer_extra(&far, &acceptor, next), Ok(()));
    assert!(acceptor.peer(&far).is_linked());
}

#[test]
fn a_worker_takes_only_so_many_extra_connections() {
    let acceptor = Worker::new(0);
    let dialers: Vec<_> = (1..=MOST_EXTRAS / (WIDTH - 1) + 1).map(|rank| Worker::new(rank as u32)).collect();
    let _links: Vec<_> = dialers.iter().map(|dialer| long_link(dialer, &acceptor)).collect();
    let mut outcomes = Vec::new();
    for dialer in &dialers {
        let extras = (1..WIDTH as u8).map(|number| Extra { dialer: dialer.card().id, offer: 1, number });
        outcomes.extend(extras.map(|extra| offer_extra(dialer, &acceptor, extra)));
    }
    assert!(outcomes[..MOST_EXTRAS].iter().all(Result::is_ok));
    assert!(matches!(outcomes[MOST_EXTRAS], Err(Refusal::Short(_))));
}

#[test]
fn a_stripe_that_names_a_connection_which_is_not_there_is_a_breach() {
    let (dialer, acceptor) = (Worker::new(0), Worker::new(1));
    let link = long_link(&dialer, &acceptor);
    (&*link).write_all(&Header { length: 1, next: 1, width: 2, wish: false }.encode()).unwrap();
    assert!(acceptor.await_departure().cause.contains("a link's width of 2 exceeds the limit of 1"));
}

#[test]
fn silence_on_one_host_is_never_a_death() {
    let (a, b) = (Worker::new(0), Worker::new(1));
    a.network.link_to(b.card(), HANG).unwrap();
    for _ in 0..10 {
        a.network.tick(Duration::from_secs(3600));
    }
    assert!(a.peer(&b).is_linked());
}
