//! The kernel's NBD driver, through generic netlink. Every call blocks.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_REQUEST,
    NetlinkDeserializable, NetlinkMessage, NetlinkPayload, ParseableParametrized,
};
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlHeader, GenlMessage};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const FAMILY: &str = "nbd";
const DESTROY_ON_DISCONNECT: u64 = 1;
const DISCONNECT_ON_CLOSE: u64 = 2;
const SOCKET_ITEM: u16 = 1;
const SOCKET_FD: u16 = 1;
const LONGEST_REPLY: usize = 8192;

#[derive(Clone, Copy, Debug)]
pub enum NbdCommand {
    Connect = 1,
    Disconnect = 2,
    Reconfigure = 3,
}

pub enum Setting {
    Size(u64),
    BlockSize(u32),
    /// The kernel never closes the connection because a request is slow.
    NoRequestTimeout,
    /// NBD's transmission flags.
    Flags(u16),
    /// Whether the last close disconnects the device. Either way, a disconnection destroys it.
    DisconnectOnClose(bool),
    Socket(OwnedFd),
    /// How long requests wait for a new socket before they fail.
    DeadTimeout(Duration),
    /// Text that the kernel keeps with the device, and asks for again at each reconfiguration.
    Backend(String),
}

fn bytes_of(attribute: &DefaultNla) -> Vec<u8> {
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

impl Setting {
    /// The numbers are those of linux/nbd-netlink.h.
    fn attribute(&self) -> DefaultNla {
        let number = |kind, value: u64| DefaultNla::new(kind, value.to_ne_bytes().into());
        let nest = |kind, inner| DefaultNla::new(kind | NLA_F_NESTED, bytes_of(&inner));
        match *self {
            Self::Size(bytes) => number(2, bytes),
            Self::BlockSize(bytes) => number(3, bytes.into()),
            Self::NoRequestTimeout => number(4, 0),
            Self::Flags(flags) => number(5, flags.into()),
            Self::DisconnectOnClose(false) => number(6, DESTROY_ON_DISCONNECT),
            Self::DisconnectOnClose(true) => number(6, DESTROY_ON_DISCONNECT | DISCONNECT_ON_CLOSE),
            Self::Socket(ref socket) => {
                let fd = DefaultNla::new(SOCKET_FD, socket.as_raw_fd().to_ne_bytes().into());
                nest(7, nest(SOCKET_ITEM, fd))
            }
            Self::DeadTimeout(timeout) => number(8, timeout.as_secs()),
            Self::Backend(ref text) => DefaultNla::new(10, [text.as_bytes(), &[0]].concat()),
        }
    }
}

#[derive(Debug)]
struct NbdMessage {
    family: u16,
    command: NbdCommand,
    attributes: Vec<DefaultNla>,
}

impl GenlFamily for NbdMessage {
    fn family_name() -> &'static str {
        FAMILY
    }

    fn family_id(&self) -> u16 {
        self.family
    }

    fn command(&self) -> u8 {
        self.command as u8
    }

    fn version(&self) -> u8 {
        1
    }
}

impl Emitable for NbdMessage {
    fn buffer_len(&self) -> usize {
        self.attributes.as_slice().buffer_len()
    }

    fn emit(&self, buffer: &mut [u8]) {
        self.attributes.as_slice().emit(buffer);
    }
}

/// A reply whose content does not matter.
#[derive(Debug)]
struct IgnoredReply;

impl ParseableParametrized<[u8], GenlHeader> for IgnoredReply {
    fn parse_with_param(_: &[u8], _: GenlHeader) -> Result<Self, DecodeError> {
        Ok(Self)
    }
}

/// Sends a request, and returns what the kernel said before it acknowledged it.
fn transact<Request, Reply>(socket: &OwnedFd, request: Request) -> io::Result<Option<Reply>>
where
    Request: GenlFamily + Emitable + std::fmt::Debug,
    Reply: NetlinkDeserializable,
{
    let mut message = NetlinkMessage::from(GenlMessage::from_payload(request));
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    net::send(socket, &bytes, SendFlags::empty())?;

    // The kernel has done the work within `send`, so its answers are there already.
    let (mut bytes, mut reply) = (vec![0; LONGEST_REPLY], None);
    loop {
        let (length, _) = net::recv(socket, &mut bytes[..], RecvFlags::DONTWAIT)?;
        let message = NetlinkMessage::deserialize(&bytes[..length]).map_err(io::Error::other)?;
        match message.payload {
            NetlinkPayload::InnerMessage(inner) => reply = Some(inner),
            NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
            _ => return Ok(reply),
        }
    }
}

/// Asking for the driver's number makes the kernel load its module.
fn find_family(socket: &OwnedFd) -> io::Result<u16> {
    let question = GenlCtrl {
        cmd: GenlCtrlCmd::GetFamily,
        nlas: vec![GenlCtrlAttrs::FamilyName(FAMILY.into())],
    };
    let reply: Option<GenlMessage<GenlCtrl>> = transact(socket, question)?;
    for attribute in reply.into_iter().flat_map(|reply| reply.payload.nlas) {
        if let GenlCtrlAttrs::FamilyId(id) = attribute {
            return Ok(id);
        }
    }
    Err(ErrorKind::NotFound.into())
}

fn explain(cause: io::Error) -> io::Error {
    let message = match cause.kind() {
        ErrorKind::NotFound => "the kernel has no NBD driver; run `modprobe nbd`",
        ErrorKind::PermissionDenied => "block devices need CAP_SYS_ADMIN; run the daemon as root",
        _ => return cause,
    };
    io::Error::new(cause.kind(), message)
}

pub fn send(command: NbdCommand, index: u32, settings: &[Setting]) -> io::Result<()> {
    crate::blocking::assert_allowed();
    let (kind, flags, protocol) = (SocketType::RAW, SocketFlags::CLOEXEC, net::netlink::GENERIC);
    let socket = net::socket_with(AddressFamily::NETLINK, kind, flags, Some(protocol));
    let socket = socket.map_err(|cause| explain(cause.into()))?;
    let mut attributes = vec![DefaultNla::new(1, index.to_ne_bytes().into())];
    attributes.extend(settings.iter().map(Setting::attribute));
    let message = NbdMessage {
        family: find_family(&socket).map_err(explain)?,
        command,
        attributes,
    };
    let reply = transact::<_, GenlMessage<IgnoredReply>>(&socket, message);
    reply.map(drop).map_err(explain)
}
