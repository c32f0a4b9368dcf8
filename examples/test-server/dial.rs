//! The server as a client, of itself or of another app.

use std::io::{self, BufRead, BufReader, Read, Write};

use socket2::{Socket, Type};

use crate::{journal, sockets};

pub fn connect(address: &str) -> io::Result<Socket> {
    let address = sockets::parse(address).map_err(io::Error::other)?;
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect(&address)?;
    Ok(socket)
}

/// One request that leaves the connection open. Records `answered` or `unanswered`.
pub fn ask(socket: Option<&Socket>) -> bool {
    let answered = socket.is_some_and(|socket| exchange(socket).unwrap_or(false));
    journal::record(if answered { "answered" } else { "unanswered" });
    answered
}

fn exchange(mut socket: &Socket) -> io::Result<bool> {
    socket.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
    let mut reader = BufReader::new(socket);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = (head.iter()).find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    reader.read_exact(&mut vec![0; length.unwrap_or(0)])?;
    Ok(head.first().is_some_and(|status| status.contains(" 200 ")))
}
