//! A blocking client for containerd's CRI socket.

use std::{path::Path, time::Duration};

use anyhow::Result;
use k8s_cri::v1::{ListPodSandboxRequest, runtime_service_client::RuntimeServiceClient};
use tokio::runtime::{Builder, Runtime};
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};

/// Calls CRI through a socket that ssh forwards from the guest.
pub struct Cri {
    runtime: Runtime,
    endpoint: Endpoint,
}

impl Cri {
    /// Does not connect yet, so the socket need not exist.
    pub fn new(socket: &Path) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?
            .timeout(Duration::from_secs(240));
        Ok(Self { runtime: Builder::new_current_thread().enable_all().build()?, endpoint })
    }

    /// Each call has its own connection, so a restart of containerd needs no handling.
    pub fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut RuntimeServiceClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        self.runtime.block_on(async {
            let mut client = RuntimeServiceClient::new(self.endpoint.connect().await?);
            Ok(call(&mut client).await?.into_inner())
        })
    }

    /// Lists every sandbox, including stopped ones.
    pub fn pod_ids(&self) -> Result<Vec<String>> {
        let listed =
            self.call(async |cri| cri.list_pod_sandbox(ListPodSandboxRequest::default()).await)?;
        Ok(listed.items.into_iter().map(|pod| pod.id).collect())
    }

    /// Fails until containerd answers CRI calls.
    pub fn check_ready(&self) -> Result<()> {
        self.pod_ids().map(drop)
    }
}
