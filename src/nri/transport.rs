//! NRI's multiplexer: two ttrpc connections, cut into frames, on one socket.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use ttrpc::proto::{MESSAGE_HEADER_LENGTH, MessageHeader};

const FRAME_HEADER: usize = 8;
/// The runtime's reader fails on a longer frame than this.
const MAX_SENT_FRAME: usize = 4096;
/// This is well above ttrpc's 4 MiB, which runtimes that cannot split a Synchronize exceed.
const MAX_MESSAGE: usize = 64 << 20;

/// One of the two ttrpc connections, by its number in the frames.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channel {
    /// The service that we serve.
    Plugin = 1,
    /// The service that we call.
    Runtime = 2,
}

/// One whole ttrpc message, put together from its frames.
#[derive(Debug, PartialEq)]
pub struct Message {
    pub channel: Channel,
    pub header: MessageHeader,
    pub payload: Bytes,
}

/// The socket, with the bytes of each channel that do not make a whole message yet.
pub struct Transport<S> {
    socket: S,
    unread: BytesMut,
    /// The channel number of the frame being read, and how much of it is still to come.
    frame: (u32, usize),
    plugin: BytesMut,
    runtime: BytesMut,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Transport<S> {
    /// Wraps a socket on which nothing has been read yet.
    pub fn new(socket: S) -> Self {
        Self {
            socket,
            unread: BytesMut::new(),
            frame: (0, 0),
            plugin: BytesMut::new(),
            runtime: BytesMut::new(),
        }
    }

    /// Waits for the next message on either channel. It is safe to cancel, as all progress is kept
    /// in `self`.
    pub async fn receive(&mut self) -> io::Result<Message> {
        loop {
            for (channel, buffer) in
                [(Channel::Runtime, &mut self.runtime), (Channel::Plugin, &mut self.plugin)]
            {
                if let Some((header, payload)) = split_message(buffer)? {
                    return Ok(Message { channel, header, payload });
                }
            }
            self.unread.reserve(1 << 16);
            if self.socket.read_buf(&mut self.unread).await? == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the runtime closed the connection",
                ));
            }
            self.demultiplex();
        }
    }

    fn demultiplex(&mut self) {
        loop {
            let (channel, left) = &mut self.frame;
            let part = self.unread.split_to(self.unread.len().min(*left));
            *left -= part.len();
            if *channel == Channel::Plugin as u32 {
                self.plugin.extend_from_slice(&part);
            } else if *channel == Channel::Runtime as u32 {
                self.runtime.extend_from_slice(&part);
            }
            if self.unread.len() < FRAME_HEADER {
                return;
            }
            self.frame = (self.unread.get_u32(), self.unread.get_u32() as usize);
        }
    }

    /// Sends one message, cut into frames that the runtime accepts.
    pub async fn send(
        &mut self,
        channel: Channel,
        header: MessageHeader,
        payload: &[u8],
    ) -> io::Result<()> {
        let header = Vec::from(header);
        let mut message = Buf::chain(header.as_slice(), payload);
        let count = message.remaining().div_ceil(MAX_SENT_FRAME);
        let mut frames = Vec::with_capacity(message.remaining() + count * FRAME_HEADER);
        while message.has_remaining() {
            let length = message.remaining().min(MAX_SENT_FRAME);
            frames.put_u32(channel as u32);
            frames.put_u32(length as u32);
            frames.put(Buf::take(&mut message, length));
        }
        self.socket.write_all(&frames).await
    }
}

fn split_message(buffer: &mut BytesMut) -> io::Result<Option<(MessageHeader, Bytes)>> {
    let Some(header) = buffer.get(..MESSAGE_HEADER_LENGTH).map(MessageHeader::from) else {
        return Ok(None);
    };
    let length = header.length as usize;
    if length > MAX_MESSAGE {
        let problem =
            format!("the runtime sent a message of {length} bytes; the most is {MAX_MESSAGE}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    if buffer.len() < MESSAGE_HEADER_LENGTH + length {
        return Ok(None);
    }
    buffer.advance(MESSAGE_HEADER_LENGTH);
    Ok(Some((header, buffer.split_to(length).freeze())))
}

/// A fuzz target: whatever the bytes, each channel's messages are the same however they are cut.
/// The first byte is the size of the pieces.
#[cfg(any(test, fuzzing))]
pub fn check_any_stream(input: &[u8]) {
    let Some((&piece, stream)) = input.split_first() else { return };
    let read = |piece: usize| {
        let (mut transport, mut found) = (Transport::new(tokio::io::empty()), [vec![], vec![]]);
        for bytes in stream.chunks(piece) {
            transport.unread.extend_from_slice(bytes);
            transport.demultiplex();
            assert!(transport.unread.len() < FRAME_HEADER);
            let buffers = [&mut transport.plugin, &mut transport.runtime];
            for (buffer, found) in buffers.into_iter().zip(&mut found) {
                found.extend(std::iter::from_fn(|| split_message(buffer).ok().flatten()));
            }
        }
        (found, transport.plugin, transport.runtime)
    };
    assert_eq!(read(usize::from(piece) + 1), read(usize::MAX));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn messages_survive_any_cutting_of_the_stream() {
        for pipe_size in [1, 7, 4096, 1 << 20] {
            let (near, far) = tokio::io::duplex(pipe_size);
            let (mut near, mut far) = (Transport::new(near), Transport::new(far));
            for (channel, size) in
                [(Channel::Plugin, 9000), (Channel::Runtime, 0), (Channel::Plugin, 3)]
            {
                let payload: Bytes = (0..size).map(|byte| byte as u8).collect();
                let header = MessageHeader::new_request(7, size);
                let (sent, received) =
                    tokio::join!(near.send(channel, header, &payload), far.receive());
                sent.unwrap();
                assert_eq!(received.unwrap(), Message { channel, header, payload });
            }
        }
    }

    #[tokio::test]
    async fn unknown_channels_are_skipped_and_absurd_lengths_refused() {
        let (mut near, far) = tokio::io::duplex(64);
        near.write_all(
            b"\0\0\0\x09\0\0\0\x02hi\0\0\0\x01\0\0\0\x0a\xff\xff\xff\xff\0\0\0\x01\x01\0",
        )
        .await
        .unwrap();
        assert_eq!(
            Transport::new(far).receive().await.unwrap_err().kind(),
            io::ErrorKind::InvalidData
        );
    }
}
