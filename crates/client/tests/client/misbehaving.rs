//! Scripted peers on the loopback interface that are not well-behaved servers.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::thread;
use std::time::Duration;

use pgreel_client::{ConnInfo, Connection, Event, Replication, Result};
use pgreel_wal::{Lsn, Timeline};

use crate::{fails, info};

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn login(version: &str) -> Vec<u8> {
    let parameter = format!("server_version\0{version}\0");
    [message(b'R', &[0; 4]), message(b'S', parameter.as_bytes()), message(b'Z', b"I")].concat()
}

fn wal(start: u64, data: &[u8]) -> Vec<u8> {
    message(b'd', &[b"w", &start.to_be_bytes()[..], &[0; 16], data].concat())
}

/// Runs `client` against a peer that sends `script` and no more, whatever it is asked.
fn against<T>(script: &[u8], options: &str, client: impl FnOnce(&ConnInfo) -> T) -> T {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let info = info(&format!("host=127.0.0.1 port={port} user=u password=p sslmode=disable {options}"));
    thread::scope(|scope| {
        scope.spawn(|| -> io::Result<()> {
            let (mut socket, _) = listener.accept()?;
            socket.write_all(script)?;
            socket.shutdown(Shutdown::Write)?;
            socket.read_to_end(&mut Vec::new()).map(drop)
        });
        client(&info)
    })
}

fn stream_to_end(info: &ConnInfo) -> Result<()> {
    let mut session = Replication::connect(info)?;
    let mut stream = session.start_replication(None, Lsn(100), Timeline(1))?;
    while stream.next(Duration::from_secs(60))? != Event::Shutdown {}
    Ok(())
}

#[test]
fn other_services_and_versions_are_refused() {
    let banner = b"SSH-2.0-OpenSSH\r\n";
    fails(against(banner, "", Connection::connect), "is it PostgreSQL");
    fails(against(b"HTTP/1.1 400", "sslmode=require", Connection::connect), "not PostgreSQL's");
    fails(against(&login("14.9"), "", Connection::connect), "version \"14.9\" is not supported");
    against(&login("18beta1 (Debian)"), "", |info| Connection::connect(info).map(drop)).unwrap();
}

#[test]
fn a_silent_server_runs_into_connect_timeout() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let conninfo =
        format!("host=127.0.0.1 port={} user=u connect_timeout=1", listener.local_addr().unwrap().port());
    fails(Connection::connect(&info(&conninfo)), "within connect_timeout");
}

#[test]
fn a_server_cannot_skip_its_half_of_scram() {
    let script = [message(b'R', b"\0\0\0\x0aSCRAM-SHA-256\0\0"), login("18.0")].concat();
    fails(against(&script, "", Connection::connect), "broke off authentication");
    fails(against(&login("18.0"), "channel_binding=require", Connection::connect), "without channel binding");
}

#[test]
fn a_gap_in_the_stream_is_an_error() {
    let script = [login("18.0"), message(b'W', &[0; 3]), wal(100, b"abc"), wal(104, b"e")].concat();
    fails(against(&script, "", stream_to_end), "WAL at 0/68 where 0/67 was due");
}

#[test]
fn a_cut_conversation_fails_and_a_damaged_one_does_not_panic() {
    let row = |columns: &[Option<&str>]| {
        let mut body = (columns.len() as u16).to_be_bytes().to_vec();
        for column in columns {
            body.extend(column.map_or(u32::MAX, |text| text.len() as u32).to_be_bytes());
            body.extend(column.unwrap_or_default().bytes());
        }
        message(b'D', &body)
    };
    let position = row(&[Some("0/1"), Some("1")]);
    let backup = [
        login("18.0"),
        position.clone(),
        row(&[None, None, Some("1")]),
        message(b'H', &[0; 3]),
        message(b'd', b"nbase.tar\0\0"),
        message(b'd', b"dtar"),
        message(b'c', b""),
        position,
        message(b'Z', b"I"),
    ];
    let stream = [login("18.0"), message(b'W', &[0; 3]), wal(100, b"abc"), message(b'C', b"COPY 0\0")];
    let take_backup = |info: &ConnInfo| {
        let mut session = Replication::connect(info)?;
        let mut backup = session.base_backup("test")?;
        while backup.next_archive()?.is_some() {}
        backup.finish().map(drop)
    };

    for (script, client) in
        [(backup.concat(), take_backup as fn(&ConnInfo) -> Result<()>), (stream.concat(), stream_to_end)]
    {
        against(&script, "", client).unwrap();
        for index in 0..script.len() {
            against(&script[..index], "", client).unwrap_err();
            let mut damaged = script.clone();
            damaged[index] = if script[index] == 0 { 0xFF } else { 0 };
            // Damage to a payload goes unnoticed, so either outcome is right.
            let _ = against(&damaged, "", client);
        }
    }
}
