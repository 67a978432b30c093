//! The requests about logins, ACLs, users and quotas, on a broker with neither SASL nor ACLs.

use larch_protocol::acl::{Acl, Operation, Pattern, Permission, ResourceType};
use larch_protocol::wire::*;
use larch_protocol::{ErrorCode, message};
use larch_tests::wait_for;

use super::Case;
use super::security_requests::*;

const DISABLED: ErrorCode = ErrorCode::SECURITY_DISABLED;

impl Case<'_> {
    pub fn sasl_handshake(mut self) {
        let reply = self.call(message!(SaslHandshakeRequest { mechanism: "PLAIN".into() }));
        assert_eq!(ErrorCode(reply.error_code), ErrorCode::ILLEGAL_SASL_STATE);
        assert_eq!((reply.mechanisms, self.connection.offsets(&self.topic, 0)), (vec![], 0..3));
    }

    pub fn sasl_authenticate(mut self) {
        let reply = self.call(SaslAuthenticateRequest::default());
        assert_eq!(ErrorCode(reply.error_code), ErrorCode::ILLEGAL_SASL_STATE);
        assert_eq!(self.connection.offsets(&self.topic, 0), 0..3);
    }

    pub fn describe_acls(mut self) {
        assert_eq!(ErrorCode(self.call(describe_acls()).error_code), DISABLED);
    }

    pub fn create_acls(mut self) {
        let acl = Acl {
            resource_type: ResourceType::Topic,
            pattern: Pattern::Literal,
            name: self.topic.clone(),
            principal: "User:ann".into(),
            host: "*".into(),
            operation: Operation::Read,
            permission: Permission::Allow,
        };
        assert_eq!(ErrorCode(self.call(create_acls(&[acl])).results[0].error_code), DISABLED);
    }

    pub fn delete_acls(mut self) {
        let reply = self.call(delete_acls("User:ann"));
        assert_eq!(ErrorCode(reply.filter_results[0].error_code), DISABLED);
    }

    pub fn quotas(mut self, alter: i16, describe: i16) {
        let reply = self.connection.call(&set_quota(&self.topic, 12_345.0), alter);
        assert_eq!(reply.entries[0].error_code, 0, "{reply:?}");
        let entry = wait_for("the quota", || {
            let reply = self.connection.call(&DescribeClientQuotasRequest::default(), describe);
            let mut entries = reply.entries.unwrap().into_iter();
            entries.find(|it| it.entity[0].entity_name.as_deref() == Some(&self.topic))
        });
        let [value] = &entry.values[..] else { panic!("{entry:?}") };
        assert_eq!((&*value.key, value.value), ("producer_byte_rate", 12_345.0));
    }

    pub fn users(mut self, alter: i16, describe: i16) {
        let reply = self.connection.call(&put_user(&self.topic, 5000), alter);
        assert_eq!(reply.results[0].error_code, 0, "{reply:?}");
        let user = wait_for("the user", || {
            let all = message!(DescribeUserScramCredentialsRequest { users: None });
            let mut users = self.connection.call(&all, describe).results.into_iter();
            users.find(|it| *it.user == self.topic)
        });
        let [credential] = &user.credential_infos[..] else { panic!("{user:?}") };
        assert_eq!((credential.mechanism, credential.iterations), (1, 5000));
    }
}
