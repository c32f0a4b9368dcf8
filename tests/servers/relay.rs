//! A gigabyte each way through `proxy`, to a client that reads more slowly than it writes.

use std::io::{Read, Write};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::rig::processes::peak_memory_kb;
use crate::site::Site;

/// A prime, so that no buffer that is dropped or repeated keeps the stream in step.
const BLOCK: usize = 1_000_003;
const BLOCKS: usize = 1074;

fn block(number: usize, noise: &[u8]) -> Vec<u8> {
    [&number.to_be_bytes(), &noise[size_of::<usize>()..]].concat()
}

#[test]
fn a_gigabyte_in_both_directions_arrives_whole_and_zsos_memory_stays_flat() {
    let site = Site::needing(&["node"]);
    let upstream = site.project.address();
    site.start(
        &format!("node echo.js {}", upstream.port()),
        &format!("handoff = 'proxy'\nupstream = '{upstream}'"),
    );
    let mut client = site.web.connect();
    client.assert_echoes("hello");
    let zso = site.project.supervisor();
    let (before, began) = (peak_memory_kb(zso), Instant::now());

    let noise: Vec<u8> = (0..BLOCK).map(|n| (n * n % BLOCK) as u8).collect();
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..BLOCKS {
                (&client.socket).write_all(&block(number, &noise)).unwrap();
            }
            client.half_close();
        });
        let mut received = vec![0; BLOCK];
        for number in 0..BLOCKS {
            // The long pauses let every buffer on the way fill up.
            let pause = if number % 200 == 0 { 500 } else { 4 };
            sleep(Duration::from_millis(pause));
            (&client.socket).read_exact(&mut received).unwrap();
            assert!(received == block(number, &noise), "block {number} differs");
        }
    });
    assert_eq!(client.rest(), "");

    let after = peak_memory_kb(zso);
    let took = began.elapsed();
    println!("1 GiB each way in {took:.1?}; zso's peak memory went from {before} to {after} kB");
    assert!(after < before + 2048);
}
