//! What the breaker and the limit have in common: each admits a call and watches it, or rejects it.

mod call;
mod fallback;
mod handle;

pub use call::{Admission, AdmissionFuture, AdmittedCall, InnerService, ServiceReply, forward};
pub use fallback::{Fallback, NoFallback, reject};
pub use handle::{Handle, Recycled, Spare};
