//! The time for which a volume serves a device.

use std::pin::Pin;

use futures_util::TryFutureExt;

use crate::engine;

/// Dropping this does not end it. Only the kernel or the volume does.
pub struct Connection(Pin<Box<dyn Future<Output = Result<(), engine::Error>> + Send + Sync>>);

impl Connection {
    pub fn until<T>(
        end: impl Future<Output = Result<T, engine::Error>> + Send + Sync + 'static,
    ) -> Self
    where
        T: 'static,
    {
        Self(Box::pin(end.map_ok(drop)))
    }

    /// Must not be awaited again once it has returned.
    pub async fn ended(&mut self) -> Result<(), engine::Error> {
        self.0.as_mut().await
    }
}
