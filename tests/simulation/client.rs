//! A client of an export: on NBD, or through the calls that the tools and the plugin use.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use iserd::engine::Volume;

use crate::nbd::{Answer, Command, FUA, NO_HOLE, NbdClient, Request};
use crate::rng::Rng;
use crate::sockets::Sockets;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrontEnd {
    Calls,
    Nbd,
    StructuredNbd,
}

impl FrontEnd {
    pub fn pick(rng: &mut Rng) -> Self {
        rng.pick(&[Self::Calls, Self::Calls, Self::Nbd, Self::StructuredNbd])
    }
}

pub struct Client {
    volume: Arc<Volume>,
    /// A connection for each queue. Without any, the calls go to the queues in turn.
    nbd: Vec<NbdClient>,
    current: Cell<usize>,
    writes_in_flight: Cell<u32>,
}

impl Client {
    pub fn connect(
        sockets: &Sockets,
        volume: Arc<Volume>,
        front_end: FrontEnd,
    ) -> io::Result<Self> {
        let structured = front_end == FrontEnd::StructuredNbd;
        let connect = || NbdClient::connect(sockets, &volume, structured);
        let queues = volume
            .queues()
            .iter()
            .filter(|_| front_end != FrontEnd::Calls);
        Ok(Self {
            nbd: queues.map(|_| connect()).collect::<Result<_, _>>()?,
            volume,
            current: Cell::new(0),
            writes_in_flight: Cell::new(0),
        })
    }

    /// Two sockets do not keep the order of what is sent on them, so writes that are under way together share one.
    async fn send(&self, request: Request<'_>) -> Answer {
        let modifies = u32::from(!matches!(request.command, Command::Read | Command::Flush));
        let next = (self.current.get() + 1) % self.nbd.len();
        if self.writes_in_flight.get() == 0 {
            self.current.set(next);
        }
        self.writes_in_flight.update(|count| count + modifies);
        let answer = self.nbd[if modifies > 0 {
            self.current.get()
        } else {
            next
        }]
        .send(request)
        .await;
        self.writes_in_flight.update(|count| count - modifies);
        answer
    }

    /// Requests reach the volume in the order of their first polls.
    pub async fn run(&self, request: Request<'_>) -> Answer {
        if !self.nbd.is_empty() {
            return self.send(request).await;
        }
        let (volume, fua) = (&self.volume, request.flags & FUA != 0);
        let (offset, length) = (request.offset as u64, request.length as u64);
        let outcome = match request.command {
            Command::Read => {
                let reply = volume.read(offset, length).await;
                return reply.map(|it| it.bytes().to_vec()).map_err(|it| it.code);
            }
            Command::Write => volume.write(offset, request.data, fua).await,
            Command::Flush => volume.flush().await,
            Command::Trim => volume.trim(offset, length, fua).await,
            Command::Zero => {
                let trims = request.flags & NO_HOLE == 0;
                volume.zero(offset, length, fua, trims).await
            }
        };
        outcome.map(|()| Vec::new()).map_err(|error| error.code)
    }
}
