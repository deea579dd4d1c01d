//! Sends a unary gRPC call whose types are known only from descriptors.

use std::error::Error;
use std::time::Duration;

use anyhow::Result;
use prost_reflect::prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, MethodDescriptor, SerializeOptions};
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request};

use super::{Answer, Call, Exchange};
use crate::request::message_from_json;

/// Connects on first use. `shared_origin` is what every node sees, as behind a load balancer.
pub(super) fn channel(origin: &str, shared_origin: &str) -> Result<Channel> {
    Ok(Endpoint::from_shared(origin.to_owned())?.origin(shared_origin.parse()?).connect_lazy())
}

/// An error is the generator's own.
pub(super) async fn exchange(
    channel: Channel,
    call: &Call<'_>,
    method: &MethodDescriptor,
    timeout: Duration,
) -> Result<Exchange> {
    let path = call.path().into_owned();
    let mut request = Request::new(message_from_json(method, call.body().as_deref().unwrap_or("{}"))?);
    *request.metadata_mut() = MetadataMap::from_headers(call.headers()?);
    let answer = async {
        let mut client = Grpc::new(channel).max_decoding_message_size(usize::MAX);
        client.ready().await?;
        let (code, metadata, body) =
            match client.unary(request, path.parse()?, Dynamic(method.output())).await {
                Ok(response) => {
                    let (metadata, message, _) = response.into_parts();
                    (Code::Ok, metadata, to_json(&message)?)
                }
                // A status with a source was made on this side, from a failed connection.
                Err(status) if status.source().is_some() => return Err(status.into()),
                Err(status) => (status.code(), status.metadata().clone(), status.message().to_owned()),
            };
        anyhow::Ok(Answer { path, status: code.into(), headers: metadata.into_headers(), body })
    };
    let answer = tokio::time::timeout(timeout, answer).await.unwrap_or_else(|late| Err(late.into()));
    Ok(Exchange { answer, metric: None })
}

fn to_json(message: &DynamicMessage) -> Result<String> {
    let mut json = Vec::new();
    let options = SerializeOptions::new().skip_default_fields(false);
    message.serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options)?;
    Ok(String::from_utf8(json)?)
}

/// Encodes any message, and decodes those of one type.
#[derive(Clone)]
struct Dynamic(MessageDescriptor);

impl Codec for Dynamic {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Dynamic {
    type Item = DynamicMessage;
    type Error = tonic::Status;

    fn encode(&mut self, message: DynamicMessage, buffer: &mut EncodeBuf<'_>) -> tonic::Result<()> {
        message.encode(buffer).map_err(|error| tonic::Status::internal(error.to_string()))
    }
}

impl Decoder for Dynamic {
    type Item = DynamicMessage;
    type Error = tonic::Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> tonic::Result<Option<DynamicMessage>> {
        let message = DynamicMessage::decode(self.0.clone(), buffer);
        message.map(Some).map_err(|error| tonic::Status::internal(error.to_string()))
    }
}
