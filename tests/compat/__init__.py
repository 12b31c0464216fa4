"""What programs and stored data of earlier releases rely on."""
