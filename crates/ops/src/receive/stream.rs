//! Following one timeline: when to write, and what to tell the server.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use pgreel_client::{Event, Position, WalStream};
use pgreel_wal::Lsn;

use super::retry::{Silence, TICK};
use super::sink::Sink;

/// Without `--synchronous`, a batch waits this long for more.
const BATCH_AGE: Duration = Duration::from_secs(1);
/// How long a batch waits for WAL that the server has announced.
const ANNOUNCED: Duration = Duration::from_millis(5);
/// A quiet server is asked for a sign of life this often.
const PING: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

pub(super) enum Ended {
    Stopped,
    Shutdown,
    Timeline(Position),
}

pub(super) fn follow(
    stream: &mut WalStream,
    sink: &mut Sink,
    synchronous: bool,
    stop: &AtomicBool,
) -> Result<Ended> {
    let mut follower = Follower { stream, sink, confirmed: None };
    let ended = follower.run(synchronous, stop);
    if ended.as_ref().is_err_and(|error| !error.is::<pgreel_client::Error>() && !error.is::<Silence>()) {
        return ended;
    }
    // What has arrived may be the last that this server ever sends.
    follower.sink.flush()?;
    follower.sink.settle()?;
    if ended.is_ok() {
        follower.confirm();
    }
    ended
}

struct Follower<'a, 'session, 'sink> {
    stream: &'a mut WalStream<'session>,
    sink: &'a mut Sink<'sink>,
    confirmed: Option<Lsn>,
}

impl Follower<'_, '_, '_> {
    fn run(&mut self, synchronous: bool, stop: &AtomicBool) -> Result<Ended> {
        let (mut heard, mut pinged, mut flushed) = (Instant::now(), Instant::now(), Instant::now());
        let mut announced = false;
        while !stop.load(Relaxed) {
            if self.sink.flushed() != self.confirmed {
                self.confirm();
                self.sink.check()?;
            }
            let urgent = synchronous && self.sink.has_batch();
            let event = match (urgent, announced) {
                (true, true) => self.stream.next(ANNOUNCED)?,
                (true, false) => self.stream.next(Duration::ZERO)?,
                (false, _) => self.stream.next(TICK)?,
            };
            let idle = event == Event::Idle;
            match event {
                Event::Wal { start, data, server_end } => {
                    announced = server_end.0 > start.0 + data.len() as u64;
                    self.sink.take(data)?;
                }
                // A server that is shutting down waits until all that it has sent is confirmed.
                Event::Keepalive { reply_requested: true, .. } => {
                    self.sink.flush()?;
                    self.confirm();
                }
                Event::Keepalive { .. } | Event::Idle => {}
                Event::EndOfTimeline(next) => return Ok(Ended::Timeline(next)),
                Event::Shutdown => return Ok(Ended::Shutdown),
            }
            if !idle {
                heard = Instant::now();
            }
            if self.sink.has_batch() {
                if urgent && idle || flushed.elapsed() >= BATCH_AGE {
                    self.sink.flush()?;
                    flushed = Instant::now();
                    // Time spent on the repository is no silence of the server's.
                    heard = flushed;
                }
            } else if idle {
                self.sink.check()?;
                if heard.elapsed() >= LONGEST_SILENCE {
                    return Err(Silence(heard.elapsed()).into());
                }
                if flushed.elapsed() >= BATCH_AGE {
                    self.sink.settle()?;
                }
                if heard.max(pinged).elapsed() >= PING {
                    let lsn = self.confirmed.unwrap_or_default();
                    self.stream.ping(lsn, lsn, Lsn(0));
                    pinged = Instant::now();
                }
            }
        }
        Ok(Ended::Stopped)
    }

    /// Even "written" is reported only of what is durable, so `remote_write` is as safe as `on`.
    fn confirm(&mut self) {
        self.confirmed = self.sink.flushed();
        let lsn = self.confirmed.unwrap_or_default();
        self.stream.send_status(lsn, lsn, Lsn(0));
    }
}
