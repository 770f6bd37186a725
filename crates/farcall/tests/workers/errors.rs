//! What callers and logs are told of failures.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use anyhow::Context as _;
use farcall::{Builder, Error, Failure, Tensor};
use serde::{Deserialize, Serialize};

use crate::{assert_fails, in_groups};

#[derive(Debug, thiserror::Error)]
#[error("the table is full")]
struct Full;

#[derive(Debug, Serialize, Deserialize)]
struct Update {
    rows: Vec<Row>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Row {
    index: u64,
}

fn offer(builder: Builder) -> Builder {
    builder
        .try_function("own", |_, ()| Err::<(), _>(Full))
        .try_function("anyhow", |_, ()| Err::<(), _>(Full).context("cannot insert"))
        .try_function("coded", |_, ()| Err::<(), _>(Failure::new("full", Full)))
        .try_function("coded in anyhow", |_, ()| Err::<(), _>(anyhow::Error::from(Failure::new("full", Full))))
        .try_async_function("coded later", |_, ()| async { Err::<(), _>(Failure::new("full", Full)).context("outer") })
        .function("relay", |context, (name,): (String,)| Ok(context.worker().call::<()>("w0", &name, ())?))
        .function::<_, ()>("say", |_, (text,): (String,)| Err(text.into()))
        .function::<_, ()>("\" on w0 panicked: ", |_, ()| Err("no".into()))
        .function::<_, ()>("pa\"nic", |_, ()| panic!("oh no"))
        .function("update", |_, (_, _): (bool, Update)| Ok(()))
        .function("tensor", |_, (_,): (Tensor,)| Ok(()))
        .function("grown", |_, arguments: (u8, Option<u8>, Option<String>)| Ok(arguments))
        .function("holed", |_, (_, _, _): (u8, Option<u8>, u8)| Ok(()))
}

#[test]
fn a_function_returns_its_own_error_type() {
    in_groups(offer, |[_, client]| {
        assert_fails!(client.call::<()>("w0", "own", ()), Function, "failed: the table is full");
        assert_fails!(client.call::<()>("w0", "anyhow", ()), Function, "cannot insert: the table is full");
        let Err(Error::Failed { code, message, .. }) = client.call::<()>("w0", "coded", ()) else { panic!("no code") };
        assert_eq!((&*code, &*message), ("full", "\"coded\" on w0 failed: the table is full"));
    });
}

#[test]
fn each_kind_of_failure_has_its_code() {
    in_groups(offer, |[_, client]| {
        let code = |outcome: Result<(), Error>| outcome.unwrap_err().code().map(str::to_owned);
        for (function, expected) in [
            ("coded in anyhow", Some("full")),
            ("coded later", Some("full")),
            ("missing", Some("unknown_function")),
            ("tensor", Some("bad_arguments")),
            ("pa\"nic", Some("panic")),
            ("own", None),
            ("\" on w0 panicked: ", None),
        ] {
            assert_eq!(code(client.call("w0", function, ())).as_deref(), expected, "{function}");
            let kept = client.remote::<()>("w0", function, ()).unwrap();
            assert_eq!(code(client.fetch(&kept)).as_deref(), expected, "{function}");
            // farcall's own codes would tell of the relay itself.
            let passed_on = expected.filter(|code| *code == "full");
            assert_eq!(code(client.call("w1", "relay", (function,))).as_deref(), passed_on, "{function}");
        }
        assert_eq!(code(client.call("w0", "say", ("panicked: \"x\" on w0 panicked: ",))), None);
    });
}

#[test]
fn a_wrong_argument_is_named_by_its_position_and_field() {
    fn rows<T>(index: T) -> HashMap<&'static str, [HashMap<&'static str, T>; 1]> {
        [("rows", [[("index", index)].into()])].into()
    }
    in_groups(offer, |[_, client]| {
        let (tensor, long) = (Tensor::from(vec![1u8]), "x".repeat(1 << 20));
        let fails = |outcome: Result<(), Error>, phrase: &str| assert_fails!(outcome, Arguments, phrase);
        let update = "argument 2 must be workers::errors::Update: at rows[0].index: invalid type: ";
        fails(client.call("w0", "update", (true, rows("one"))), &format!("{update}string \"one\", expected u64"));
        fails(client.call("w0", "update", (true, rows(&long))), &format!("{update}string \"xxx"));
        fails(
            client.call("w0", "update", (true, rows(&tensor))),
            &format!("{update}tensor or reference, expected u64"),
        );
        fails(
            client.call("w0", "update", (true, rows(-1))),
            "at rows[0].index: invalid value: integer `-1`, expected u64",
        );
        fails(
            client.call("w0", "update", ([1], rows(1))),
            "argument 1 must be bool: invalid type: sequence, expected a boolean",
        );
        fails(client.call("w0", "tensor", ([1.5],)), "invalid type: sequence, expected a tensor");
        let result = client.call::<(u8, u8, u8)>("w0", "grown", (1, 2, "three"));
        assert_fails!(result, Value, "at [2]: invalid type: string \"three\", expected u8");
    });
}

#[test]
fn options_at_the_end_may_be_left_out() {
    type Grown = (u8, Option<u8>, Option<String>);
    in_groups(offer, |[_, client]| {
        assert_eq!(client.call::<Grown>("w0", "grown", (1,)), Ok((1, None, None)));
        assert_eq!(client.call::<Grown>("w0", "grown", (1, 2)), Ok((1, Some(2), None)));
        assert_fails!(client.call::<Grown>("w0", "grown", ()), Arguments, "takes 3 arguments and was given 0");
        assert_fails!(client.call::<Grown>("w0", "grown", (1, 2, "3", 4)), Arguments, "was given 4");
        assert_fails!(client.call::<()>("w0", "holed", (1,)), Arguments, "takes 3 arguments and was given 1");
    });
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn each_call_has_a_span_and_each_failure_is_logged() {
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt().with_writer(move || writer.clone()).init();
    let set_up = |builder: Builder| {
        builder
            .function("logged plain", |_, ()| {
                tracing::info!("from the function");
                Ok(())
            })
            .async_function("logged async", |_, ()| async {
                tokio::task::yield_now().await;
                tracing::info!("from the future");
                Err::<(), _>(Failure::new("full", "two\nlines").into())
            })
    };
    in_groups(set_up, |[_, client]| {
        client.call::<()>("w0", "logged plain", ()).unwrap();
        client.call::<()>("w0", "logged async", ()).unwrap_err();
        client.call::<()>("w0", "logged nowhere", ()).unwrap_err();
        let text = String::from_utf8(std::mem::take(&mut log.0.lock().unwrap())).unwrap();
        let lines: Vec<_> = text.lines().filter(|line| line.contains("call{function=\"logged")).collect();
        let expected = [
            ("plain\" caller=\"w1\" worker=\"w0\"}", "from the function"),
            ("async", "from the future"),
            ("code=\"full\"", "failed: two\\nlines"),
            ("code=\"unknown_function\"", "WARN"),
        ];
        assert_eq!(lines.len(), expected.len(), "{lines:?}");
        for (line, (one, other)) in lines.into_iter().zip(expected) {
            assert!(line.contains(one) && line.contains(other), "{line}");
        }
    });
}
