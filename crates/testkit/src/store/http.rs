//! As much HTTP/1.1 as passes between a client and MinIO or Azurite.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

/// A request or a reply. Its body is whole, and its `Content-Length` is right.
#[derive(Debug, Clone)]
pub(super) struct Message {
    pub first_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn new(first_line: &str, headers: &[(&str, &str)], body: Vec<u8>) -> Self {
        let headers = headers.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut message = Self { first_line: first_line.to_owned(), headers, body: Vec::new() };
        message.set_body(body);
        message
    }

    pub fn error(status: u16, code: &str) -> Self {
        let body = format!("<?xml version='1.0' encoding='UTF-8'?><Error><Code>{code}</Code></Error>");
        Self::new(&format!("HTTP/1.1 {status} {code}"), &[("Content-Type", "application/xml")], body.into())
    }

    pub fn read_head(input: &mut impl BufRead) -> io::Result<Self> {
        let mut message = Self { first_line: read_line(input)?, headers: Vec::new(), body: Vec::new() };
        while let Some((name, value)) = read_line(input)?.split_once(':') {
            message.headers.push((name.to_owned(), value.trim().to_owned()));
        }
        Ok(message)
    }

    pub fn read_body(&mut self, input: &mut impl BufRead) -> io::Result<()> {
        let mut body = Vec::new();
        if self.take_header("Transfer-Encoding").is_some() {
            while read_counted(&read_line(input)?, 16, input, &mut body)? > 0 {
                read_line(input)?;
            }
            while !read_line(input)?.is_empty() {}
        } else if let Some(length) = self.header("Content-Length") {
            read_counted(length, 10, input, &mut body)?;
        } else {
            return Ok(());
        }
        self.set_body(body);
        Ok(())
    }

    pub fn set_body(&mut self, body: Vec<u8>) {
        self.take_header("Content-Length");
        self.headers.push(("Content-Length".to_owned(), body.len().to_string()));
        self.body = body;
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(found, _)| found.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }

    fn take_header(&mut self, name: &str) -> Option<String> {
        let index = self.headers.iter().position(|(found, _)| found.eq_ignore_ascii_case(name))?;
        Some(self.headers.remove(index).1)
    }

    /// The status of a reply.
    pub fn status(&self) -> Option<u16> {
        self.first_line.split(' ').nth(1)?.parse().ok()
    }

    pub fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        output.write_all(format!("{}\r\n{headers}\r\n", self.first_line).as_bytes())?;
        output.write_all(&self.body)
    }
}

fn read_line(input: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    match input.read_line(&mut line)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(line.trim_end().to_owned()),
    }
}

/// Appends to `body` as many bytes as `count` spells.
fn read_counted(count: &str, radix: u32, input: &mut impl Read, body: &mut Vec<u8>) -> io::Result<u64> {
    let count = u64::from_str_radix(count, radix).map_err(io::Error::other)?;
    match input.take(count).read_to_end(body)? as u64 == count {
        true => Ok(count),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// Sends a request to a loopback port, on a connection of its own, and reads the reply.
pub(super) fn exchange(port: u16, request: &Message) -> io::Result<Message> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true)?;
    // A server that refuses a request may answer and hang up before it has read the body.
    let sent = request.write(&mut stream);
    let mut input = BufReader::new(stream);
    let mut reply = Message::read_head(&mut input).map_err(|error| sent.err().unwrap_or(error))?;
    while reply.status() == Some(100) {
        reply = Message::read_head(&mut input)?;
    }
    if !request.first_line.starts_with("HEAD ") && !matches!(reply.status(), Some(204 | 304)) {
        reply.read_body(&mut input)?;
    }
    reply.take_header("Connection");
    Ok(reply)
}
