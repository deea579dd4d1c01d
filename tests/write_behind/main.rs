//! Write-behind, on real files.

mod back_pressure;
mod batches;
mod crash;
#[cfg(target_os = "linux")]
mod full_disk;
mod invalidation;
mod journal;
mod lifecycle;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod own_process;
mod reads;
mod support;
mod values;
