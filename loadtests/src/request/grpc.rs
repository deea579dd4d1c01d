//! Finds a gRPC method in a `.proto` file or a descriptor set, and converts its messages from JSON.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use serde::Deserialize;

/// `grpc = { ... }`. The method is the request's `path`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GrpcTable {
    /// A `.proto` file, or else a descriptor set.
    file: PathBuf,
    /// Where imports are looked for, before the file's own folder.
    #[serde(default)]
    include: Vec<PathBuf>,
}

impl GrpcTable {
    /// The method at `path`, such as `/shop.Catalog/GetProduct`.
    pub fn open(&self, path: &str, folder: &Path) -> Result<MethodDescriptor> {
        let file = self.file.display();
        let pool = self.descriptors(folder).with_context(|| format!("cannot read {file}"))?;
        let methods = || pool.services().flat_map(|service| service.methods().collect_vec());
        let path_of =
            |method: &MethodDescriptor| format!("/{}/{}", method.parent_service().full_name(), method.name());
        let method = methods().find(|method| path_of(method) == path).with_context(|| {
            format!("{file} has no method {path}; it has: {}", methods().map(|m| path_of(&m)).join(", "))
        })?;
        ensure!(
            !method.is_client_streaming() && !method.is_server_streaming(),
            "{path} is a stream, and only unary calls can be sent"
        );
        Ok(method)
    }

    fn descriptors(&self, folder: &Path) -> Result<DescriptorPool> {
        let file = folder.join(&self.file).canonicalize()?;
        if file.extension().is_none_or(|extension| extension != "proto") {
            return DescriptorPool::decode(&*std::fs::read(&file)?)
                .context("it is no whole descriptor set; make one with `protoc --include_imports -o`");
        }
        let includes = self.include.iter().map(|include| {
            (folder.join(include).canonicalize()).with_context(|| format!("no folder {}", include.display()))
        });
        let mut includes: Vec<_> = includes.collect::<Result<_>>()?;
        includes.extend(file.parent().map(Path::to_owned));
        let mut compiler = protox::Compiler::new(includes)?;
        // Only its `Debug` form has the line.
        compiler.open_file(&file).map_err(|error| anyhow!("{error:?}"))?;
        Ok(compiler.descriptor_pool())
    }
}

pub(crate) fn message_from_json(method: &MethodDescriptor, json: &str) -> Result<DynamicMessage> {
    let mut input = serde_json::Deserializer::from_str(json);
    let message = DynamicMessage::deserialize(method.input(), &mut input);
    let message = message.and_then(|message| input.end().map(|()| message));
    message.with_context(|| format!("the body is no {} in JSON", method.input().full_name()))
}
