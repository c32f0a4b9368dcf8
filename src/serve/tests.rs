//! What holds of the fallback, the probe and the admin ports, whatever the other side sends and
//! however the network cuts it up.

use std::io::{Read, Write};
use std::rc::Rc;
use std::time::{Duration, Instant};

use http::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use socket2::{Domain, Socket, Type};

use super::*;

/// zso's end, and the other.
fn pair() -> (Socket, Socket) {
    Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap()
}

/// Sends `input` in pieces of `size`, with all the turns that zso wants after each. Returns what
/// zso has sent.
fn converse(
    mut peer: &Socket,
    input: &[u8],
    size: usize,
    mut advance: impl FnMut(&mut [u8]) -> Next,
) -> Vec<u8> {
    for piece in input.chunks(size) {
        peer.write_all(piece).unwrap();
        let mut turns = (0..100).map(|_| advance(&mut [0; 64]));
        if turns.find(|&next| next != Next::Again).expect("it spins") == Next::Close {
            break;
        }
    }
    let mut output = Vec::new();
    let _ = peer.read_to_end(&mut output);
    output
}

fn fallback(input: &[u8], size: usize, body: &str) -> String {
    let ((own, peer), now) = (pair(), Instant::now());
    let page = Page::text(StatusCode::SERVICE_UNAVAILABLE, Some(body), Duration::ZERO);
    let mut refusal = Refusal::new(own, Rc::new(page), now);
    String::from_utf8(converse(&peer, input, size, |buffer| {
        refusal.advance(buffer, now)
    }))
    .unwrap()
}

fn probe(input: &[u8], size: usize) -> Option<bool> {
    let ((own, peer), now) = (pair(), Instant::now());
    let mut probe = Probe::new(
        own,
        ProbeRequest::Get {
            path: "/".into(),
            host: "localhost".into(),
        },
        now + Duration::from_secs(1),
    );
    converse(&peer, input, size, |buffer| probe.advance(buffer, now));
    probe.take_result()
}

/// The question, or else what zso has answered by itself.
fn inquire(dialect: Dialect, input: &[u8], size: usize) -> Result<Query, String> {
    let ((own, peer), now) = (pair(), Instant::now());
    let mut inquiry = AdminConnection::new(own, dialect, now);
    let output = converse(&peer, input, size, |buffer| inquiry.advance(buffer, now));
    inquiry
        .query()
        .cloned()
        .ok_or_else(|| String::from_utf8(output).unwrap())
}

/// `good` with a few bytes changed.
fn garbled(good: &'static str) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![select(&b" \r\n:/%?\0"[..]), any::<u8>()];
    vec((0..good.len(), byte), 0..3).prop_map(move |changes| {
        let mut bytes = good.as_bytes().to_vec();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        bytes
    })
}

fn is_one_reply(text: &str) -> bool {
    text.split_once("\r\n\r\n").is_some_and(|(head, body)| {
        head.starts_with("HTTP/1.1 ") && head.ends_with(&format!("Content-Length: {}", body.len()))
    })
}

const REQUEST: &str = "GET /health/web?a=b HTTP/1.1\r\nHost: a\r\n\r\n";

proptest! {
    #[test]
    fn any_request_gets_the_whole_fallback_and_nothing_of_its_own(
        request in "(GET|POST|OPTIONS|PROPFIND) /[!-~]{0,40} HTTP/1\\.[01]\r?\n(?s:.){0,40}",
        body in "(?s:.){0,40}",
        size in 1..50_usize,
    ) {
        let reply = fallback(request.as_bytes(), size, &body);
        prop_assert!(is_one_reply(&reply) && reply.ends_with(&body), "{reply:?}");
        prop_assert_eq!(reply, fallback(REQUEST.as_bytes(), 99, &body));
    }

    #[test]
    fn a_garbled_request_gets_the_whole_fallback_or_nothing(input in garbled(REQUEST), size in 1..50_usize) {
        let reply = fallback(&input, size, "sorry");
        prop_assert!(reply.is_empty() || is_one_reply(&reply), "{reply:?}");
        prop_assert_eq!(reply, fallback(&input, 99, "sorry"));
    }

    #[test]
    fn a_check_goes_by_the_final_status(
        interim in "(HTTP/1\\.1 10[023] A\r\n(Link: </a>\r\n)?\r\n){0,2}",
        status in 200..600_u16,
        rest in "( [A-Za-z ]{0,9})?\r?\n(?s:.){0,40}",
        size in 1..50_usize,
    ) {
        let reply = format!("{interim}HTTP/1.1 {status}{rest}");
        prop_assert_eq!(probe(reply.as_bytes(), size), Some(status < 400));
    }

    #[test]
    fn only_http_passes_a_check(input in garbled("HTTP/1.1 200 OK\r\n\r\n"), size in 1..50_usize) {
        let passes = probe(&input, size) == Some(true);
        prop_assert!(!passes || input.trim_ascii_start().starts_with(b"HTTP/1."));
        prop_assert_eq!(passes, probe(&input, 99) == Some(true));
    }

    #[test]
    fn a_name_reaches_both_admin_ports_as_it_is(
        name in "[\\pL\\pN][\\pL\\pN._-]{0,20}",
        end in "\r?\n",
        size in 1..50_usize,
    ) {
        let encoded = utf8_percent_encode(&name, NON_ALPHANUMERIC);
        let request = format!("GET /health/{encoded} HTTP/1.0{end}{end}");
        let expected = Ok(Query::Health(Some(name.clone())));
        prop_assert_eq!(&inquire(Dialect::Http, request.as_bytes(), size), &expected);
        prop_assert_eq!(&inquire(Dialect::Agent, format!("{name}{end}").as_bytes(), size), &expected);
    }

    #[test]
    fn a_garbled_admin_request_is_a_question_or_gets_one_refusal(input in garbled(REQUEST), size in 1..50_usize) {
        let outcome = inquire(Dialect::Http, &input, size);
        if let Err(reply) = &outcome {
            prop_assert!(reply.is_empty() || is_one_reply(reply) && reply.starts_with("HTTP/1.1 4"), "{reply:?}");
        }
        prop_assert_eq!(outcome, inquire(Dialect::Http, &input, 99));
    }

    #[test]
    fn any_line_is_one_question_to_the_agent(mut line in vec(any::<u8>(), 0..99), size in 1..50_usize) {
        line.push(b'\n');
        let query = inquire(Dialect::Agent, &line, size);
        prop_assert!(matches!(query, Ok(Query::Health(_))));
        prop_assert_eq!(query, inquire(Dialect::Agent, &line, 100));
    }
}
