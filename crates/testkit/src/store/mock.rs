//! An HTTP server on loopback that answers as a test says.

use std::io::{self, BufReader};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;

use super::Request;
use super::http::Message;

type Answer = dyn FnMut(&Request, Vec<u8>) -> Message + Send;

struct State {
    answer: Box<Answer>,
    requests: usize,
}

/// It takes one request at a time, and stops on drop.
pub struct Mock {
    port: u16,
    state: Option<Arc<Mutex<State>>>,
}

impl Mock {
    /// `answer` gets each request with its body, and gives a status and a body.
    pub fn start(mut answer: impl FnMut(&Request, &str) -> (u16, String) + Send + 'static) -> Self {
        Self::of_messages(move |request, body| {
            let (status, body) = answer(request, &String::from_utf8_lossy(&body));
            Message::new(&format!("HTTP/1.1 {status} Mock"), &[], body.into())
        })
    }

    pub(super) fn of_messages(answer: impl FnMut(&Request, Vec<u8>) -> Message + Send + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind a loopback port");
        let port = listener.local_addr().expect("a bound socket has an address").port();
        let state = Arc::new(Mutex::new(State { answer: Box::new(answer), requests: 0 }));
        let weak = Arc::downgrade(&state);
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| weak.strong_count() > 0) {
                let weak = weak.clone();
                thread::spawn(move || serve(client, &weak));
            }
        });
        Self { port, state: Some(state) }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// How many requests it has had.
    pub fn requests(&self) -> usize {
        self.state.as_ref().map_or(0, |state| state.lock().unwrap_or_else(PoisonError::into_inner).requests)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.state = None;
        // Wakes the listener, so that it sees that.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

fn serve(mut client: TcpStream, state: &Weak<Mutex<State>>) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut input = BufReader::new(client.try_clone()?);
    loop {
        let mut message = Message::read_head(&mut input)?;
        message.read_body(&mut input)?;
        let Some(state) = state.upgrade() else { return Ok(()) };
        let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
        state.requests += 1;
        (state.answer)(&Request::of(&message), message.body).write(&mut client)?;
    }
}
