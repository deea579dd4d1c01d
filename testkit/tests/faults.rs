//! What a client sees of each fault.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::Result;
use testkit::{Link, Proxy, Redis};

fn send_ping(addr: SocketAddr) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(addr)?;
    stream.write_all(b"PING\r\n")?;
    Ok(stream)
}

fn read_pong(stream: &mut TcpStream, limit: Duration) -> std::io::Result<()> {
    stream.set_read_timeout(Some(limit))?;
    let mut reply = [0; 7];
    stream.read_exact(&mut reply)?;
    assert_eq!(&reply, b"+PONG\r\n");
    Ok(())
}

const BRIEFLY: Duration = Duration::from_millis(200);
const PATIENTLY: Duration = Duration::from_secs(10);

fn assert_silent_until(addr: SocketAddr, heal: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut stream = send_ping(addr)?;
    let silence = read_pong(&mut stream, BRIEFLY).unwrap_err();
    assert_eq!(silence.kind(), ErrorKind::WouldBlock);
    heal()?;
    Ok(read_pong(&mut stream, PATIENTLY)?)
}

#[test]
fn a_frozen_server_answers_when_it_thaws() -> Result<()> {
    let redis = Redis::start()?;
    redis.freeze()?;
    assert_silent_until(redis.addr(), || redis.thaw())
}

#[test]
fn a_black_hole_delivers_when_it_heals() -> Result<()> {
    let redis = Redis::start()?;
    let proxy = Proxy::start(redis.addr())?;
    proxy.set(Link::BlackHole);
    assert_silent_until(proxy.addr(), || {
        proxy.set(Link::Pass);
        Ok(())
    })
}

#[test]
fn a_delay_holds_replies_back() -> Result<()> {
    let redis = Redis::start()?;
    let proxy = Proxy::start(redis.addr())?;
    proxy.set(Link::Delay(BRIEFLY));
    let start = Instant::now();
    read_pong(&mut send_ping(proxy.addr())?, PATIENTLY)?;
    assert!(start.elapsed() >= BRIEFLY);
    Ok(())
}

#[test]
fn refusing_cuts_open_connections() -> Result<()> {
    let redis = Redis::start()?;
    let proxy = Proxy::start(redis.addr())?;
    let mut stream = send_ping(proxy.addr())?;
    read_pong(&mut stream, PATIENTLY)?;
    proxy.set(Link::Refuse);
    let cut = read_pong(&mut stream, PATIENTLY).unwrap_err();
    assert_eq!(cut.kind(), ErrorKind::UnexpectedEof);
    Ok(())
}
