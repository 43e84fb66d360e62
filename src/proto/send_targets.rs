//! Discovery by SendTargets: the initiator's [`Query`] and the target's [`Responder`].

use super::Violation;
use super::keys::{self, Incoming, Keys, MAX_TEXT, NOT_UNDERSTOOD, Outgoing};
use super::login::is_usable_name;
use super::pdu::{CONTINUE, FINAL, MAX_DATA, NO_TAG, Pdu, opcode};
use super::target_address::TargetAddress;
use crate::text::quote;

/// The longest answer that is read: room for about 80,000 targets.
pub const MAX_LISTING: usize = 8 * 1024 * 1024;
/// The most PDUs in an answer: enough for the longest one in the smallest segments.
const MAX_RESPONSES: usize = 65536;
/// Further unusable entries are only counted.
const MAX_WARNINGS: usize = 32;

const TASK_TAG: u32 = 1;
const REJECT_UNSUPPORTED: u8 = 0x05;
const LOGOUT_RECOVERY: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Safe to print.
    pub name: String,
    /// With none, the target is at the portal that was asked.
    pub addresses: Vec<TargetAddress>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    /// As they were listed, so a name may come more than once.
    pub targets: Vec<Entry>,
    /// What was skipped, each as a sentence that is safe to print.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub enum Step {
    /// Send this, and wait for the next PDU.
    Send(Pdu),
    /// Wait for the next PDU.
    Wait,
    Done(Listing),
}

#[derive(Default)]
pub struct Query {
    incoming: Incoming,
    responses: usize,
}

impl Query {
    /// The machine, and its first request.
    pub fn start() -> (Self, Pdu) {
        let request = Pdu::new(opcode::TEXT_REQUEST, FINAL, TASK_TAG)
            .with_transfer_tag(NO_TAG)
            .with_data(b"SendTargets=All\0".to_vec());
        (Self::default(), request)
    }

    pub fn handle_response(&mut self, pdu: &Pdu) -> Result<Step, Violation> {
        self.responses += 1;
        if self.responses > MAX_RESPONSES {
            return Err(Violation(format!(
                "its list of targets was not over after {MAX_RESPONSES} PDUs"
            )));
        }
        match pdu.opcode() {
            // One request is open, so the task tag says nothing.
            opcode::TEXT_RESPONSE => {
                self.incoming.push(&pdu.data, MAX_LISTING)?;
                if pdu.has_flag(FINAL) && !pdu.has_flag(CONTINUE) {
                    return parse_listing(&self.incoming.take()).map(Step::Done);
                }
                // Without a transfer tag there is no way to ask for more.
                if pdu.transfer_tag() == NO_TAG {
                    return parse_unfinished(&self.incoming.take()).map(Step::Done);
                }
                let more = Pdu::new(opcode::TEXT_REQUEST, FINAL, TASK_TAG);
                Ok(Step::Send(more.answering(pdu)))
            }
            // Like Linux, answer no ping here: SCST takes only logins and text in iSER discovery.
            opcode::NOP_IN | opcode::ASYNC_MESSAGE => Ok(Step::Wait),
            opcode::REJECT => Err(Violation(format!(
                "it rejected SendTargets with reason {:#04x}",
                pdu.header[2]
            ))),
            other => Err(Violation(format!(
                "it answered SendTargets with a stray PDU of opcode {other:#04x}"
            ))),
        }
    }
}

/// Leaves out a last pair without its zero byte, since half of a name may be another target's.
fn parse_unfinished(text: &[u8]) -> Result<Listing, Violation> {
    let end = text.iter().rposition(|&byte| byte == 0);
    let (whole, rest) = text.split_at(end.map_or(0, |end| end + 1));
    let mut listing = parse_listing(whole)?;
    if !rest.is_empty() {
        let warning = "skipped the end of the list of targets, which breaks off";
        listing.warnings.push(warning.into());
    }
    Ok(listing)
}

fn parse_listing(text: &[u8]) -> Result<Listing, Violation> {
    let mut listing = Listing::default();
    let mut skipped = 0;
    // Addresses after an unusable name must not go to the target before it.
    let mut in_entry = false;
    for item in keys::items(text) {
        let item = String::from_utf8_lossy(item);
        let entry = listing.targets.last_mut().filter(|_| in_entry);
        let problem = match (item.split_once('='), entry) {
            (Some(("TargetName", name)), _) => {
                in_entry = is_usable_name(name);
                if in_entry {
                    listing.targets.push(Entry {
                        name: name.to_owned(),
                        addresses: Vec::new(),
                    });
                    continue;
                }
                format!("skipped the target {}: its name is unusable", quote(name))
            }
            (Some(("TargetAddress", address)), Some(entry)) => match address.parse() {
                Ok(address) => {
                    entry.addresses.push(address);
                    continue;
                }
                Err(problem) => format!("skipped an address of {}: {problem}", entry.name),
            },
            (Some(("SendTargets", value)), _) if keys::is_refusal(value) => {
                return Err(Violation(format!("it answered SendTargets with {value}")));
            }
            (Some(_), _) => continue,
            (None, _) => {
                in_entry &= !item.starts_with("TargetName");
                format!("skipped {}, which is not KEY=VALUE", quote(&item))
            }
        };
        if listing.warnings.len() < MAX_WARNINGS {
            listing.warnings.push(problem);
        } else {
            skipped += 1;
        }
    }
    if skipped > 0 {
        let summary = format!("skipped {skipped} more unusable entries");
        listing.warnings.push(summary);
    }
    Ok(listing)
}

#[derive(Debug)]
pub enum Reply {
    Send(Pdu),
    /// The initiator logged out.
    SendAndClose(Pdu),
    Nothing,
}

/// The target's end of a discovery session, or of the text requests in a normal one.
pub struct Responder {
    segment: usize,
    incoming: Incoming,
    outgoing: Outgoing,
    /// The task tag and transfer tag of the exchange in progress.
    open: Option<(u32, u32)>,
    last_transfer_tag: u32,
}

impl Responder {
    /// No response carries more data than `max_send_segment`, or than [`MAX_DATA`].
    pub fn new(max_send_segment: u32) -> Self {
        Self {
            segment: (max_send_segment as usize).clamp(1, MAX_DATA),
            incoming: Incoming::default(),
            outgoing: Outgoing::default(),
            open: None,
            last_transfer_tag: 0,
        }
    }

    /// Takes any PDU of the session. `visible` lists the targets that this initiator may use; it
    /// is called once for each SendTargets. On an error, close the connection.
    pub fn handle_request(
        &mut self,
        request: &Pdu,
        visible: impl FnOnce() -> Vec<Entry>,
    ) -> Result<Reply, Violation> {
        let reply = |opcode| Pdu::new(opcode, FINAL, request.task_tag());
        Ok(match request.opcode() {
            opcode::TEXT_REQUEST => Reply::Send(self.handle_text(request, visible)?),
            opcode::NOP_OUT if request.task_tag() == NO_TAG => Reply::Nothing,
            opcode::NOP_OUT => {
                let echo = request.data.iter().copied().take(self.segment).collect();
                let pong = reply(opcode::NOP_IN).with_transfer_tag(NO_TAG);
                Reply::Send(pong.with_data(echo))
            }
            opcode::LOGOUT_REQUEST => {
                let mut response = reply(opcode::LOGOUT_RESPONSE);
                if request.header[1] & !FINAL == LOGOUT_RECOVERY {
                    // The same number as a response: connection recovery is not supported.
                    response.header[2] = LOGOUT_RECOVERY;
                }
                Reply::SendAndClose(response)
            }
            _ => {
                let mut reject = Pdu::new(opcode::REJECT, FINAL, NO_TAG);
                reject.header[2] = REJECT_UNSUPPORTED;
                Reply::Send(reject.with_data(request.header.to_vec()))
            }
        })
    }

    fn handle_text(
        &mut self,
        request: &Pdu,
        visible: impl FnOnce() -> Vec<Entry>,
    ) -> Result<Pdu, Violation> {
        if request.transfer_tag() == NO_TAG {
            (self.incoming, self.outgoing) = Default::default();
        } else if self.open != Some((request.task_tag(), request.transfer_tag())) {
            return Err(Violation::new(
                "it continued a text exchange that is not open",
            ));
        }
        // Some initiators repeat their question with each request for more, which is ignored.
        if self.outgoing.is_empty() {
            self.incoming.push(&request.data, MAX_TEXT)?;
            if !request.has_flag(CONTINUE) {
                let keys = Keys::parse(&self.incoming.take())?;
                self.answer(&keys, visible);
            }
        }
        let piece = self.outgoing.next_piece(self.segment);
        let finished = request.has_flag(FINAL) && !request.has_flag(CONTINUE);
        let flags = match (self.outgoing.is_empty(), finished) {
            (false, _) => CONTINUE,
            (true, false) => 0,
            (true, true) => FINAL,
        };
        self.last_transfer_tag = self.last_transfer_tag % (NO_TAG - 1) + 1;
        self.open = (flags != FINAL).then_some((request.task_tag(), self.last_transfer_tag));
        Ok(Pdu::new(opcode::TEXT_RESPONSE, flags, request.task_tag())
            .with_transfer_tag(self.open.map_or(NO_TAG, |(_, tag)| tag))
            .with_data(piece))
    }

    fn answer(&mut self, keys: &Keys, visible: impl FnOnce() -> Vec<Entry>) {
        for (key, value) in keys.iter() {
            if key != "SendTargets" && !keys::is_refusal(value) {
                self.outgoing.push(key, NOT_UNDERSTOOD);
            }
        }
        let Some(wanted) = keys.get("SendTargets").map(str::to_lowercase) else {
            return;
        };
        for entry in visible() {
            if matches!(&*wanted, "all" | "") || entry.name.to_lowercase() == wanted {
                self.outgoing.push("TargetName", &entry.name);
                for address in &entry.addresses {
                    self.outgoing.push("TargetAddress", address);
                }
            }
        }
    }
}
