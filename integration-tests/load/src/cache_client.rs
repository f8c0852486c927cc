//! A client for real Redis and memcached. Their own benchmarks report only when they end, and the
//! benchmark needs each request's time.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{
    on_threads,
    progress::{Entry, Log, now},
};

/// A write to the log for each request would cost as much as the request.
const ENTRIES_PER_WRITE: usize = 32;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Cache {
    Redis,
    Memcached,
}

/// A request, and the reply that it must get.
type Exchange = (&'static [u8], &'static [u8]);

impl Cache {
    /// Returns its usual port, and the exchanges that store a value and that read it.
    fn protocol(self) -> (u16, Exchange, Exchange) {
        match self {
            Self::Redis => {
                (6379, (b"SET key value\r\n", b"+OK\r\n"), (b"GET key\r\n", b"$5\r\nvalue\r\n"))
            }
            Self::Memcached => (
                11211,
                (b"set key 0 0 5\r\nvalue\r\n", b"STORED\r\n"),
                (b"get key\r\n", b"VALUE key 0 5\r\nvalue\r\nEND\r\n"),
            ),
        }
    }
}

fn connect(port: u16) -> Result<TcpStream> {
    // The server's pod may only just have started.
    for _ in 0..100 {
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
            Ok(stream) => return Ok(stream),
            Err(_) => sleep(Duration::from_millis(100)),
        }
    }
    Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?)
}

fn expect_reply(mut stream: &TcpStream, expected: &[u8]) -> Result<()> {
    let reply = &mut [0; 64][..expected.len()];
    stream.read_exact(reply)?;
    ensure!(reply == expected, "the server replied {}", reply.escape_ascii());
    Ok(())
}

/// Each thread keeps one read in flight on each of its connections. A unit is one read.
pub fn query(cache: Cache, threads: usize, connections: usize) -> Result<()> {
    let (log, (port, store, read)) = (Log::open()?, cache.protocol());
    let thread = |_| -> Result<()> {
        let streams = (0..connections).map(|_| connect(port)).collect::<Result<Vec<_>>>()?;
        for mut stream in &streams {
            stream.set_nodelay(true)?;
            stream.write_all(store.0)?;
            expect_reply(stream, store.1)?;
            stream.write_all(read.0)?;
        }
        let mut waits: Vec<_> = streams.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
        let (mut sent_at, mut entries) = (vec![now(); connections], Vec::new());
        loop {
            // Freezing the pod interrupts the call.
            rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
            for ((mut stream, wait), sent_at) in streams.iter().zip(&waits).zip(&mut sent_at) {
                if wait.revents().is_empty() {
                    continue;
                }
                expect_reply(stream, read.1)?;
                let ended = now();
                entries.push(Entry {
                    ended,
                    taken: ended - *sent_at,
                    units: 1,
                    ..Entry::default()
                });
                *sent_at = ended;
                stream.write_all(read.0)?;
            }
            if entries.len() >= ENTRIES_PER_WRITE {
                log.write_all(entries.drain(..))?;
            }
        }
    };
    on_threads(threads, thread).map(drop)
}
