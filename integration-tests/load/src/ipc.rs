//! Endless loads that are made of wake-ups.

use std::{
    io::{Read, Write, pipe},
    os::unix::net::{UnixListener, UnixStream},
    thread,
    time::Duration,
};

use anyhow::Result;

use crate::{on_threads, progress::Log, work::compute};

const SERVER: &str = "/run/load/server";
const GROUPS: usize = 2;
const GROUP_SIZE: usize = 10;

fn echo(mut from: impl Read, mut to: impl Write, work: Duration) -> std::io::Result<()> {
    loop {
        from.read_exact(&mut [0])?;
        compute(work);
        to.write_all(&[0])?;
    }
}

/// A unit is one round trip of one pair.
pub fn ping_pong(pairs: usize) -> Result<()> {
    let log = Log::open()?;
    let pair = |_| {
        let ((far_in, mut near_out), (mut near_in, far_out)) = (pipe()?, pipe()?);
        thread::spawn(move || echo(far_in, far_out, Duration::ZERO));
        log.repeat(20, || {
            Ok(near_out.write_all(&[0]).and_then(|()| near_in.read_exact(&mut [0]))?)
        })
    };
    on_threads(pairs, pair).map(drop)
}

/// A unit is one message. Each sender writes to every receiver of its group in turn.
pub fn hackbench() -> Result<()> {
    let (log, mut inboxes) = (Log::open()?, Vec::new());
    for _ in 0..GROUPS * GROUP_SIZE {
        let (inbox, mut reader) = UnixStream::pair()?;
        thread::spawn(move || while reader.read_exact(&mut [0; 100]).is_ok() {});
        inboxes.push(inbox);
    }
    let sender = |index: usize| {
        let (group, mut sent) = (&inboxes[index / GROUP_SIZE * GROUP_SIZE..][..GROUP_SIZE], 0);
        log.repeat(50, || {
            sent += 1;
            Ok((&group[sent % GROUP_SIZE]).write_all(&[0; 100])?)
        })
    };
    on_threads(inboxes.len(), sender).map(drop)
}

pub fn serve() -> Result<()> {
    let _ = std::fs::remove_file(SERVER);
    for client in UnixListener::bind(SERVER)?.incoming() {
        let client = client?;
        thread::spawn(move || echo(&client, &client, Duration::from_micros(100)));
    }
    Ok(())
}

/// A unit is one request. Half of the threads never ask, so the CPUs stay full while the others wait.
pub fn ask(threads: usize) -> Result<()> {
    const WORK: Duration = Duration::from_millis(5);
    let log = Log::open()?;
    let thread = |index: usize| {
        if index % 2 == 1 {
            loop {
                compute(WORK);
            }
        }
        let mut server = UnixStream::connect(SERVER)?;
        log.repeat(1, || {
            compute(WORK);
            Ok(server.write_all(&[0]).and_then(|()| server.read_exact(&mut [0]))?)
        })
    };
    on_threads(threads, thread).map(drop)
}
